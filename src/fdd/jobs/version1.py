"""The settings fingerprints of version 1 journals, which are required to match one of their lines to an input."""

from fdd.diffusion.presets import PRESETS
from fdd.restorer import Settings
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.runtime.weights import PRETRAINED_DIRECTORY

# The version, the default threshold and the pretrained weights of the release that wrote these journals.
RELEASE = "0.1.0"
THRESHOLD = 0.45
PRETRAINED_DIGESTS = {
    "fast": "20fd480309dce08d4d72ecb7b3aae27503505bebf8e8e0a30f4e729a90e6eaef",
    "filters": "c033cc5094d1bcb2d499e58a7683fd2684717aa65d5d38c0ecc25e69820a337d",
    "prior": "44d7d4637d63b16e21e7a5ec3b7694e4c4b10632a6c1270c5794b1c455ce9346",
}


def compute_version_1_fingerprints(settings: Settings) -> dict[str, bool]:
    """Map the fingerprints of the defaults and of `settings` to whether `settings` would reproduce their outputs."""
    return {_compute_fingerprint(Settings()): False, _compute_fingerprint(settings): _is_reproducible(settings)}


def _get_weights_paths(settings: Settings) -> dict[str, str | None]:
    """Return the path of each type of weights that `settings` uses. None denotes the pretrained weights."""
    paths = {}
    if settings.method == "fast" or settings.threshold is not None:
        paths["fast"] = settings.weights
    if settings.method in PRESETS:
        paths |= {"prior": settings.prior, "filters": settings.filters}
    return paths


def _compute_fingerprint(settings: Settings) -> str:
    weights_digests = [
        compute_content_digest(path) if path else PRETRAINED_DIGESTS[weights_type]
        for weights_type, path in _get_weights_paths(settings).items()
    ]
    options = settings.method, settings.steps, settings.threshold, settings.guidance, settings.seed
    return compute_digest(RELEASE, *options, weights_digests, PRESETS.get(settings.method, THRESHOLD))


def _is_reproducible(settings: Settings) -> bool:
    has_same_weights = all(
        compute_content_digest(PRETRAINED_DIRECTORY / f"{weights_type}.safetensors") == PRETRAINED_DIGESTS[weights_type]
        for weights_type, path in _get_weights_paths(settings).items()
        if not path
    )
    return has_same_weights and not settings.families and not settings.stride
