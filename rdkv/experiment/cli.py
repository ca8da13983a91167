"""`rdkv KEY=VALUE ...`, which is also `python run.py KEY=VALUE ...`."""

import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rdkv.errors import RdkvError

PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # a wheel, or a checkout


@hydra.main(config_path=str(CONFIGS), config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    from rdkv.experiment.runner import run  # here, so that --help does not wait for torch

    settings = OmegaConf.to_container(config, resolve=True)
    assert isinstance(settings, dict)
    try:
        run({str(key): value for key, value in settings.items()}, in_sweep=HydraConfig.get().mode == RunMode.MULTIRUN)
    except RdkvError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("stopped; the same command resumes", file=sys.stderr)
        sys.exit(130)
