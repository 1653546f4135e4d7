import numpy as np
import torch
from PIL import Image

from domainbed_daerm.plugin.inputs import inputs_of, is_random


def write_camelyon(root):
    rng = np.random.default_rng(0)
    rows = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for hospital in range(5):
        name = f"patient_00{hospital}_node_0"
        (root / "patches" / name).mkdir(parents=True)
        for number in range(5):
            pixels = rng.integers(0, 255, (96, 96, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / "patches" / name / f"patch_{name}_x_{number}_y_0.png")
            rows.append(f"{len(rows) - 1},00{hospital},0,{number},0,{number % 2},{hospital},{hospital},0")
    (root / "metadata.csv").write_text("\n".join(rows))
    (root / "RELEASE_v1.0.txt").touch()


def test_a_wilds_training_domain_gives_prototypes_what_a_test_domain_would(domainbed, tmp_path):
    write_camelyon(tmp_path / "camelyon17_v1.0")
    trained_on = domainbed.datasets.WILDSCamelyon(str(tmp_path), [0], {"data_augmentation": True})[1]
    held_out = domainbed.datasets.WILDSCamelyon(str(tmp_path), [1], {"data_augmentation": True})[1]
    _, split = domainbed.lib.misc.split_dataset(trained_on, 1)
    inputs = inputs_of(split, split._daerm_environment)

    expected = torch.stack([held_out[row][0] for row in split.keys])
    assert torch.equal(inputs.read(np.arange(4)), expected)
    assert not is_random(inputs)
    assert not torch.equal(split[0][0], expected[0])  # training still augments
