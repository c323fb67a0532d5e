"""A vLLM platform plug-in that runs the CUDA wheel's engine on a CPU. vLLM finds it by the dist-info folder beside it.

The wheel has a whole CPU worker in Python, and lacks only the few compiled operations in `kernels`.
"""


def platform_name():
    return "vllm_on_cpu.platform.TorchCpuPlatform"
