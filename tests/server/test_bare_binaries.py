"""Whether a binary that was built elsewhere is taken for a CUDA build."""

import pytest
from support import run

from buildtool.targets import resolve


@pytest.mark.compile
@pytest.mark.parametrize("has_kernels", [False, True])
def test_a_statically_linked_server_is_known_by_its_kernels(tmp_path, has_kernels):
    # nvcc puts its kernels into this section. tests/reach/test_fatbin.py checks that on a real nvcc's output.
    section = ".nv_fatbin" if has_kernels else ".other"
    source = tmp_path / "main.c"
    source.write_text(f'__attribute__((section("{section}"))) char data[8] = "x";\nint main() {{}}\n')
    run("gcc", source, "-o", tmp_path / "llama-server")
    assert resolve.resolve(tmp_path / "llama-server").cuda is has_kernels
