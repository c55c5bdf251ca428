"""How many saved-again copies an import catches, how many other subjects it joins, and its cost.

    CBM_TUNE_DATA=FOLDER python benchmarks/near_copies.py [--most 200000]

FOLDER holds `breast_usg/`, `ddti_thyroid/` and `wbcatt/`. Without it, only drawn sets are used.

Recall: up to 500 images of a set each get a copy, as a further subject, and the share that join
their original is given for each way of saving. Joined: in the set alone, the share of subjects
that are joined with another, identical images of the real sets aside. Cost: CPU seconds of the
search among signatures of drawn images, of which a hundredth are half-size JPEG copies.
"""

import argparse
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

from cbmtune.datasets.groups import connected
from cbmtune.datasets.images.near_copies import near_pairs
from cbmtune.datasets.images.signature import signature, without_blanks

SAVINGS = {
    "JPEG 60": (1, "JPEG", 60),
    "half": (0.5, "PNG", 0),
    "half, JPEG 60": (0.5, "JPEG", 60),
    "0.7, WebP 75": (0.7, "WEBP", 75),
}
COPIED = 500
DRAWN = 400
random = np.random.default_rng(0)

Subject = Sequence[Image.Image]


def saved_again(image: Image.Image, scale: float, format: str, quality: int) -> Image.Image:
    smaller = image.resize((round(image.width * scale), round(image.height * scale)))
    smaller.save(file := io.BytesIO(), format, quality=quality)
    return Image.open(file)


def picture(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def texture(side: int, grain: float, contrast: float) -> np.ndarray:
    smooth = gaussian_filter(random.normal(size=(side, side)), grain)
    return contrast * smooth / smooth.std()


def bordered() -> Image.Image:
    return picture(np.pad(120 + texture(160, 3, 12), 48, constant_values=255))


def vignetted(radii: tuple[float, float] = (0.1, 0.22)) -> Image.Image:
    """A smooth oval on plain skin, in a dermatoscope's black ring."""
    y, x = np.mgrid[-0.5:0.5:256j, -0.5:0.5:256j]
    (left, top), (wide, tall) = random.normal(0, 0.05, 2), random.uniform(*radii, 2)
    lesion = 0.5 - np.tanh(4 * (np.hypot((x - left) / wide, (y - top) / tall) - 1)) / 2
    skin = random.uniform(170, 200) - random.uniform(30, 90) * lesion + random.normal(0, 4, x.shape)
    return picture(skin * np.clip(40 * (0.48 - np.hypot(x, y)), 0, 1))


def centred(noise: float) -> Image.Image:
    """A disc with only a radius and a darkness of its own."""
    radius = np.hypot(*np.mgrid[-0.5:0.5:256j, -0.5:0.5:256j])
    skin = 180 - random.uniform(60, 100) * (radius < random.uniform(0.1, 0.3))
    return picture((skin + random.normal(0, noise, radius.shape)) * (1.3 - 2 * radius).clip(0, 1))


def overlaid(blank: bool = False) -> Image.Image:
    """A scanner's screen, of which the scan fills a quarter."""
    screen = Image.new("L", (320, 320))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, 319, 20), 180)
    for y in range(30, 310, 14):
        draw.text((2, y), "GAIN 54", 255)
        draw.text((280, y), "12 Hz", 255)
    if not blank:
        screen.paste(picture(90 + texture(160, 3, 25)), (80, 80))
    return screen


def dark() -> Image.Image:
    return picture(random.normal(random.integers(3), 1, (256, 256)))


def drawn_sets() -> Iterator[tuple[str, list[Subject]]]:
    makers: dict[str, Callable[[], Image.Image]] = {
        "white border": bordered,
        "vignette": vignetted,
        "vignette, small lesions": lambda: vignetted((0.03, 0.07)),
        "vignette, centred discs": lambda: centred(6),
        "vignette, centred discs, no noise": lambda: centred(0),
        "scanner overlay": overlaid,
        "noise, 16 px": lambda: picture(random.uniform(0, 255, (16, 16))),
    }
    for name, make in makers.items():
        yield name, [[make()] for _ in range(DRAWN)]
    blanks = [dark(), Image.new("L", (320, 320)), overlaid(blank=True)]
    yield (
        "overlay, and a blank frame each",
        [[overlaid(), blanks[at % 4] if at % 4 < 3 else dark()] for at in range(DRAWN)],
    )
    yield "digits, 8 px", [[picture(ink * 255 / 16)] for ink in load_digits().images]


def real_sets(folder: Path) -> Iterator[tuple[str, list[Subject]]]:
    def read(pattern: str) -> list[Subject]:
        return [[Image.open(path).convert("RGB")] for path in sorted(folder.glob(pattern))]

    yield "BrEaST", read("breast_usg/*/case???.png")
    cases = sorted(path.stem for path in folder.glob("ddti_thyroid/*.xml"))
    yield "DDTI", [[view for [view] in read(f"ddti_thyroid/{case}_*.jpg")] for case in cases]
    yield "WBCAtt", (cells := read("wbcatt/*/*/*.jpg"))
    for side in (64, 28):
        yield f"WBCAtt at {side} px", [[cell.resize((side, side))] for [cell] in cells]


def signed(subjects: Sequence[Subject]) -> list[np.ndarray]:
    return [np.stack([signature(view) for view in views]) for views in subjects]


def groups(subjects: Sequence[np.ndarray], identical_only: bool = False) -> np.ndarray:
    owners = np.repeat(range(len(subjects)), list(map(len, subjects)))
    signatures = without_blanks(np.concatenate(subjects)[:, None])[:, 0]
    pairs = near_pairs(signatures, owners)
    if identical_only:
        pairs = pairs[(signatures[pairs[:, 0]] == signatures[pairs[:, 1]]).all(axis=1)]
    return connected(len(subjects), owners[pairs])


def measure(name: str, subjects: Sequence[Subject], is_real: bool) -> str:
    own = signed(subjects)
    found = groups(own)
    rightly = groups(own, identical_only=True) if is_real else np.arange(len(own))
    joined = np.isin(found, found[found != rightly])
    chosen = random.permutation(len(subjects))[:COPIED]
    recalls = []
    for saving in SAVINGS.values():
        copies = signed([[saved_again(subjects[at][0], *saving)] for at in chosen])
        found = groups(own + copies)
        recalls.append(f"{np.mean(found[chosen] == found[len(own) :]):.1%}")
    return f"| {name} | {len(own):,} | {joined.mean():.2%} | {' | '.join(recalls)} |"


def costs(most: int) -> Iterator[str]:
    """The images share a border, which makes every pair a candidate: the search's slow case."""
    signatures = []
    for _ in range(most // 100):
        images = [
            picture(np.pad(random.normal(120, 25, (12, 12)), 4, constant_values=255)).resize(
                (96, 96)
            )
            for _ in range(99)
        ]
        signatures += map(signature, [*images, saved_again(images[-1], 0.5, "JPEG", 60)])
    for count in (most // 16, most // 4, most):
        start = time.process_time()
        found = connected(count, near_pairs(np.stack(signatures[:count]), np.arange(count)))
        seconds = time.process_time() - start
        caught = found[99::100] == found[98:-1:100]
        wrong = count - len(set(found.tolist())) - caught.sum()
        yield f"| {count:,} | {seconds:.1f} | {caught.mean():.1%} | {wrong} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--most", type=int, default=200_000, help="images in the largest search")
    most = parser.parse_args().most
    print(f"| Images | Subjects | Joined | {' | '.join(SAVINGS)} |")
    data = os.environ.get("CBM_TUNE_DATA")
    for name, subjects in real_sets(Path(data)) if data else ():
        print(measure(name, subjects, is_real=True), flush=True)
    for name, subjects in drawn_sets():
        print(measure(name, subjects, is_real=False), flush=True)
    if most:
        print("\n| Images | CPU seconds | Copies caught | Wrong joins |", *costs(most), sep="\n")


if __name__ == "__main__":
    main()
