import logging

import pytest

torch = pytest.importorskip("torch")

# Or pytest gives it a handler, and Dynamo then takes the time to describe all that it does.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
