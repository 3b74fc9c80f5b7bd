"""A small convolutional classifier for grey images, such as scikit-learn's 8 x 8 digits."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def _weights(name, fan_in, fan_out):
    prior = dist.Normal(0, (2 / fan_in) ** 0.5)
    return numpyro.sample(name, prior.expand([fan_in, fan_out]).to_event(2))


def _bias(name, size):
    return numpyro.sample(name, dist.Normal(0, 1).expand([size]).to_event(1))


def model(x, y=None, num_classes=10, channels=8):
    """`x` is (rows, height, width), with even sides and values from about 0 to 1."""
    rows, height, width = x.shape
    # A 3 x 3 convolution as one product over patches, which makes its weights a dense layer's.
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1)))
    patches = jnp.stack(
        [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)], axis=-1
    )
    maps = jax.nn.relu(patches @ _weights("kernel", 9, channels) + _bias("kernel_bias", channels))
    blocks = maps.reshape(rows, height // 2, 2, width // 2, 2, channels)
    pooled = blocks.sum(axis=(2, 4)).reshape(rows, -1) / 2
    logits = pooled @ _weights("head", pooled.shape[1], num_classes)
    logits += _bias("head_bias", num_classes)
    with numpyro.plate("images", rows):
        numpyro.sample("obs", dist.Categorical(logits=logits), obs=y)
