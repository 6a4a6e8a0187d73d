"""Files as users would bring them."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def digit_images():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return np.rint(digits.images[order] * 255 / 16).astype(np.uint8), digits.target[order]


def write_images(folder, images, labels):
    for place, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{place}.png")
    return folder


def write_site_table(path, seed, rows=60, classes=("ill", "well")):
    rng = np.random.default_rng(seed)
    lines = ["age,dose,ward,label"]
    for _ in range(rows):
        age, ward = rng.integers(20, 90), rng.choice(["east", "west", f"annex{seed}"])
        dose = "?" if rng.random() < 0.1 else f"{rng.normal(5, 2):.2f}"
        lines.append(f"{age},{dose},{ward},{classes[0] if age > 55 else classes[-1]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path
