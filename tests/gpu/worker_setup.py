import os

from verl_ext.trainer import worker_setup


def set_up():
    worker_setup.set_up()
    # veRL's workers and its vLLM servers. The others would spend their time importing.
    if "MASTER_PORT" in os.environ or "NCCL_CUMEM_ENABLE" in os.environ:
        from tests.gpu import hollow

        hollow.spare_verl_the_rest()
