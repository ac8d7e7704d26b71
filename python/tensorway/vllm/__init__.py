"""Weight sync for vLLM. Its engines need only the option, since vLLM finds this package itself.

    llm = vllm.LLM(name, weight_transfer_config={"backend": "tensorway"})

    sender = tensorway.vllm.Sender(model, llm)   # on each trainer rank; or give a server's URL
    sender.send_weights()                        # after each step

Importing this does not import vLLM, which a trainer need not have.
"""

from tensorway.vllm._plugin import register
from tensorway.vllm._sender import Sender, TrainerInitInfo

__all__ = ["Sender", "TrainerInitInfo", "register"]
