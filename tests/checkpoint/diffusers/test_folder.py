"""Which model an export takes, and the folder that diffusers loads."""

import json

import diffusers
import pytest
import torch
import torch.distributed as dist
from torch import nn

from fp8train import checkpoint
from tests.checkpoint.diffusers import models
from tests.checkpoint.diffusers.models import converted, export, flux
from tests.checkpoint.helpers import llama
from tests.distributed.common import mesh
from tests.distributed.launch import on_ranks

WEIGHTS = "diffusion_pytorch_model.safetensors"


def loaded(folder):
    kind = getattr(diffusers, json.loads((folder / "config.json").read_text())["_class_name"])
    model, info = kind.from_pretrained(folder, torch_dtype=torch.bfloat16, output_loading_info=True)
    assert not any(info.values())
    return model


def assert_holds(folder, state):
    expected = {key: value.bfloat16() for key, value in state.items()}
    torch.testing.assert_close(loaded(folder).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("build", [flux, models.unet])
def test_a_converted_model_gives_its_master_weights(build, tmp_path):
    model = converted(build(), "rowwise")
    assert not export(model, tmp_path, format="bf16")
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", WEIGHTS}
    assert_holds(tmp_path, model.state_dict())


def test_the_config_is_that_of_save_pretrained(tmp_path):
    model = models.unet()  # its sample size is given by position
    model.register_to_config(center_input_sample=True)
    model.save_config(tmp_path / "theirs")
    export(model, tmp_path / "ours", format="bf16")
    ours, theirs = ((tmp_path / name / "config.json").read_text() for name in ("ours", "theirs"))
    assert ours == theirs


def test_what_diffusers_keeps_in_fp32_is_not_rounded(tmp_path):
    model = converted(models.wan(), "current")
    export(model, tmp_path, format="bf16")
    state = loaded(tmp_path).state_dict()
    for key in ("scale_shift_table", "condition_embedder.time_embedder.linear_1.weight"):
        assert torch.equal(state[key], model.state_dict()[key])


def test_a_native_file_is_dequantized_into_shards_that_replace_the_old_file(tmp_path):
    model, native = converted(flux(), "nvfp4"), tmp_path / "last.fp8.safetensors"
    checkpoint.save(nn.ModuleDict({"denoiser": model, "other": nn.Linear(2, 2)}), native)
    model.save_config(tmp_path / "pipeline" / "transformer")
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    flux().save_pretrained(out := tmp_path / "out")
    options = {"format": "bf16", "base": tmp_path / "pipeline", "shard_size": 500_000}
    with pytest.raises(FileExistsError, match="--force"):
        export(native, out, **options)
    export(native, out, force=True, **options)
    assert (out / f"{WEIGHTS}.index.json").exists() and not (out / WEIGHTS).exists()
    saved = checkpoint.load_dequantized(native)
    assert_holds(out, {key: saved[f"denoiser.{key}"] for key in model.state_dict()})


def test_a_lightning_checkpoint_gives_its_master_weights(tmp_path):
    import lightning

    from fp8train import FP8Callback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.transformer = flux()

        def training_step(self, batch):
            return models.flux_output(self.transformer).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=[FP8Callback()], **quiet)
    trainer.fit(task := Task(), [torch.zeros(1)])
    trainer.save_checkpoint(last := tmp_path / "last.ckpt")
    task.transformer.save_config(tmp_path / "base")
    export(last, tmp_path / "out", format="bf16", base=tmp_path / "base")
    assert_holds(tmp_path / "out", task.transformer.state_dict())
    export(last, saved := tmp_path / "saved.safetensors", format="comfyui", base=tmp_path / "base")
    export(task, live := tmp_path / "live.safetensors", format="comfyui")
    assert saved.read_bytes() == live.read_bytes() and b"input_scale" in live.read_bytes()


def test_a_folder_with_variants_is_a_source_and_never_an_output(tmp_path):
    (model := flux()).save_pretrained(source := tmp_path / "source")
    flux().half().save_pretrained(source, variant="fp16")
    export(source, tmp_path / "out", format="bf16")
    assert_holds(tmp_path / "out", model.state_dict())
    for origin, options in [(source, {}), (model, {"base": source})]:
        with pytest.raises(ValueError, match="is the source or the base"):
            export(origin, source, format="bf16", force=True, **options)


def test_of_several_models_the_converted_one_is_taken(tmp_path):
    parts = nn.ModuleDict({"text": llama(), "average": flux(), "unet": models.unet()})
    export(parts, tmp_path / "text", format="bf16")
    assert (tmp_path / "text" / "model.safetensors").exists()
    with pytest.raises(ValueError, match=r"several diffusers models \(average, unet\)"):
        export(parts, tmp_path / "model.safetensors", format="comfyui")
    parts["trained"] = torch.compile(model := converted(flux(), "current"))
    export(parts, tmp_path / "still text", format="bf16")
    assert (tmp_path / "still text" / "model.safetensors").exists()
    del parts["text"]
    export(parts, tmp_path / "trained", format="bf16")
    assert_holds(tmp_path / "trained", model.state_dict())
    parts["unet"].save_config(tmp_path / "base")
    export(parts, tmp_path / "unet", format="bf16", base=tmp_path / "base")
    assert_holds(tmp_path / "unet", parts["unet"].state_dict())


def test_the_other_formats_name_the_two_that_work(tmp_path):
    (model := flux()).save_pretrained(tmp_path / "source")
    for source, options in [(model, {}), (tmp_path / "source", {"format": "deepseek"})]:
        with pytest.raises(ValueError, match=r"--format comfyui, or --format bf16"):
            export(source, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_layers": 2}, "is missing"),
        ({"num_single_layers": 0}, "has no place in"),
        ({"joint_attention_dim": 64}, "has shape"),
        ({"_class_name": "FluxPipeline"}, "not a model that diffusers"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(fields, message, tmp_path):
    checkpoint.save(model := flux(), native := tmp_path / "last.fp8.safetensors")
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text(json.dumps(json.loads(model.to_json_string()) | fields))
    with pytest.raises(ValueError, match=message):
        export(native, tmp_path / "out", format="bf16", base=base)
    assert not (tmp_path / "out").exists()


def test_weights_that_training_bypasses_are_refused(tmp_path):
    from peft import LoraConfig

    (fused := flux()).fuse_qkv_projections()
    (adapted := flux()).add_adapter(LoraConfig(target_modules=["to_q"]))
    for model, message in [(fused, "fuse_qkv_projections"), (adapted, "adapters first")]:
        with pytest.raises(ValueError, match=message):
            export(model, tmp_path, format="bf16")


def test_a_teacher_is_not_taken_for_the_adapted_student_beside_it(tmp_path):
    from peft import LoraConfig

    (student := flux()).add_adapter(LoraConfig(target_modules=["to_q"]))
    both = nn.ModuleDict({"teacher": flux(), "student": student})
    checkpoint.save(both, native := tmp_path / "last.fp8.safetensors")
    student.save_config(tmp_path / "base")
    with pytest.raises(ValueError, match="more than one model that fits"):
        export(native, tmp_path / "out", format="bf16", base=tmp_path / "base")


@on_ranks(2)
def test_a_sharded_model_exports_what_one_process_does(tmp_path):
    from torch.distributed.fsdp import fully_shard

    def export_both(folder):
        export(model, folder, format="bf16")
        export(model, folder / "comfyui.safetensors", format="comfyui")

    model = models.trained_flux("delayed")
    if dist.get_rank() == 0:
        export_both(tmp_path / "single")
    fully_shard(model, mesh=mesh())
    export_both(tmp_path / "sharded")
    for name in (WEIGHTS, "config.json", "comfyui.safetensors"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("single", "sharded")}) == 1
