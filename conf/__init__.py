"""The configuration files, which a wheel carries as `rdkv.conf`."""
