"""Writes tables and scans/ into the current folder: drawn lesions, to try cbm-tune on.

    python docs/sample_cases.py [CASES]

cases.csv has that many, and new_cases.csv and other_site.csv have half as many each.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

random = np.random.default_rng(0)
y, x = np.mgrid[-1:1:96j, -1:1:96j]


def scan(shape: str, margin: str, halo: str) -> Image.Image:
    lobes = 0.3 * np.sin(5 * np.arctan2(y, x) + random.uniform(0, 6)) * (shape == "irregular")
    distance = np.hypot(x, 1.3 * y) / (random.uniform(0.3, 0.5) * (1 + lobes))
    grey = np.select([distance < 1, (distance < 1.3) & (halo == "yes")], [60, 150], 120)
    blur = ImageFilter.GaussianBlur(4 if margin == "indistinct" else 1)
    smooth = np.asarray(Image.fromarray(grey.astype(np.uint8)).filter(blur))
    return Image.fromarray((smooth + random.normal(0, 15, x.shape)).clip(0, 255).astype(np.uint8))


def write(name: str, cases: range, sites: list[str]) -> None:
    with Path(name).open("x", newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "site", "shape", "margin", "halo", "diagnosis"])
        for case in cases:
            signs = random.random(3) < 0.5
            values = zip(("oval", "sharp", "no"), ("irregular", "indistinct", "yes"), strict=True)
            findings = [pair[int(sign)] for pair, sign in zip(values, signs, strict=True)]
            diagnosis = "malignant" if signs.sum() + random.normal(0, 0.4) > 1.5 else "benign"
            table.writerow([case, random.choice(sites), *findings, diagnosis])
            scan(*findings).save(f"scans/{case}_1.png")


count = int(sys.argv[1] if sys.argv[1:] else 60)
numbers = range(1, 1 + 2 * count)
Path("scans").mkdir()
write("cases.csv", numbers[:count], ["north", "south"])
write("new_cases.csv", numbers[count::2], ["north", "south"])
write("other_site.csv", numbers[count + 1 :: 2], ["east"])
