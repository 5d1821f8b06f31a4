"""Properties of generated programs. `STAGEJIT_FUZZ=20` runs twenty times as many, drawn afresh."""

import pytest

pytest.importorskip("hypothesis")
