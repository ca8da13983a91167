name: test
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # No test may skip for want of data. Only the comparisons with the official benchmarks' own files are left out.
      PYTEST_ADDOPTS: --require-data -m "not official_data"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-both
