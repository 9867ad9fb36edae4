import jax
import jax.numpy as jnp
import numpy as np

from attnseg import ops
from tests.arrays import make_normal_array


def test_materialize_array_prevents_fusion_in_optimized_cpu_hlo():
    x = make_normal_array(16, 24)

    def is_fused(barrier):
        """Compile `cos(barrier(sin(x)))`, and test whether one fusion has both functions."""
        with jax.default_device("cpu"):
            program = jax.jit(lambda x: jnp.cos(barrier(jnp.sin(x)))).lower(x).compile()
        np.testing.assert_allclose(program(x), np.cos(np.sin(x)), rtol=1e-6)
        fusions = [text for text in program.as_text().split("\n\n") if "ENTRY" not in text]
        return any(" sine(" in text and " cosine(" in text for text in fusions)

    assert is_fused(lambda x: x)
    assert not is_fused(ops.materialize_array)
