"""The public import path of `Imitation`. The code that runs models is in `mmdeploy_parity.models`."""
