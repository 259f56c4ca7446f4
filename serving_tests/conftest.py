"""Keeps the tests on this machine. The libraries read these variables when they are imported."""

import os
import sys

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    # Without these, vLLM finds its own address by aiming a socket at a public one.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CACHE_ROOT=os.path.join(sys.prefix, "vllm-cache"),
    VLLM_TARGET_DEVICE="cpu",
    VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD="0",
    CUDA_VISIBLE_DEVICES="",
    TORCHDYNAMO_DISABLE="1",
)
