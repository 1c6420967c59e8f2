"""A process that runs the blocks that it is sent."""

import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import pumice
from pumice.sweep._blocks import Block, make_block
from pumice.sweep._forms import forms_for
from pumice.sweep._layers import Op
from pumice.sweep._outcome import Outcome
from pumice.sweep._reference import has_layer_weights, reference_device
from pumice.sweep._runs import Saved, dynamic_axes, run
from pumice.sweep._workers import Settings

_SAVED_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def serve(pipe: Connection, settings: Settings, folder: str) -> None:
    """Sends pairs of a word and a value, which `_workers` reads."""
    warnings.simplefilter("ignore")  # PyTorch's own. Those of a run are recorded.
    torch.set_num_threads(1)
    # Thousands of shaders would push out the user's own, and tuning would change what a seed runs.
    os.environ["PUMICE_CACHE_DIR"] = folder
    try:
        device = open_device(settings.device, Path(tempfile.mkdtemp(dir=folder)))
    except pumice.Error as error:
        pipe.send(("refused", error))
        return
    pipe.send(("opened", f"{device}, against PyTorch {torch.__version__} on {reference_device()}"))
    while True:
        pipe.send(("idle", None))
        seed, first_form = pipe.recv()
        # Windows may refuse to remove a file that is still open.
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as files:
            try:
                _run_block(pipe, seed, first_form, settings, Path(files))
            except pumice.DeviceError as error:  # A lost device stays lost to this process.
                pipe.send(("lost", f"the device failed: {error}"))
                return
            except Exception:
                pipe.send(("finished", Outcome(seed, failure=traceback.format_exc().rstrip())))


def open_device(device: str | None, folder: Path) -> str:
    """Gives the name of the GPU that `device` chooses."""
    saved = Saved(Block("", Op("neg", torch.neg), [(torch.ones(2),)]), torch.float32, folder)
    return pumice.load(saved.path, device=device, compute_units="gpu_only").device


def _run_block(pipe: Connection, seed: int, first: int, settings: Settings, folder: Path) -> None:
    block = make_block(seed, settings.is_small)
    forms = forms_for(seed, has_layer_weights(block.module))
    saved: dict[torch.dtype, Saved] = {}
    for index, form in list(enumerate(forms))[first:]:
        outcome = Outcome(seed, block.description, str(form), form.kind, any(dynamic_axes(block)))
        pipe.send(("started", (outcome, index)))
        dtype = _SAVED_DTYPES.get(form.precision, torch.float32)
        try:
            if dtype not in saved:
                saved[dtype] = Saved(block, dtype, folder)
            run(saved[dtype], form, settings.device, outcome)
        except pumice.DeviceError:
            raise
        except pumice.Error as error:
            outcome.failure = f"error: {error}"
        except Exception:
            outcome.failure = traceback.format_exc(limit=-4).rstrip()
        pipe.send(("finished", outcome))
