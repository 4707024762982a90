import os

import pytest
import torch

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    # Triton 3.6 turns a loop's bound into an int in a way that NumPy 2.4 refuses.
    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")
