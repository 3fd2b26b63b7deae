import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from image_files import epoch, idx_bytes, jpeg, marked, picture, png, white_box, write_records
from nbtensor import MXNetError, image, io, nd
from nbtensor.core.errors import FormatError

IMAGES = np.stack([picture(seed=seed) for seed in range(7)])
PLANES = IMAGES.transpose(0, 3, 1, 2).astype("float32")
PADDED = [([0, 1, 2], 0), ([3, 4, 5], 0), ([6, 0, 1], 2)]
BOX = [0.2, 0.25, 0.6, 0.8]
BOX_LABELS = [[3, 5, 9, 1, *BOX], [3, 5, 9, 2, *BOX, 4, *BOX], [3, 5, 9]]
BOTH = pytest.mark.parametrize("kind", [io.ImageRecordIter, image.ImageIter])


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records"), IMAGES)


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("boxes"), [marked(BOX)] * 3, BOX_LABELS)[0]


def reader(path, kind=io.ImageRecordIter, **options):
    return kind(**{"path_imgrec": path, "batch_size": 3, "data_shape": (3, 12, 16)} | options)


def pixels(path, **options):
    return reader(path, **{"batch_size": 7} | options).next().data[0].asnumpy()


@BOTH
def test_every_epoch_has_every_image(records, kind):
    iterator = reader(records[0], kind)
    assert (iterator.provide_data, iterator.provide_label) == ([("data", (3, 3, 12, 16))], [("softmax_label", (3,))])
    batches = list(iterator)
    assert_array_equal(np.concatenate([batch.data[0].asnumpy() for batch in batches])[:7], PLANES, strict=True)
    assert [epoch(iterator) for _ in range(3)] == [[], PADDED, PADDED]
    iterator.next()
    iterator.reset()
    assert epoch(iterator) == PADDED
    assert epoch(reader(records[0], kind, batch_size=16)) == [([*range(7), *range(7), 0, 1], 9)]


@BOTH
@pytest.mark.parametrize("is_indexed", [False, True])
def test_shuffled_parts_cover_the_file(records, kind, is_indexed):
    random.seed(0)
    options = {"path_imgidx": records[1] if is_indexed else None, "shuffle": True, "batch_size": 1}
    for count in (3, 9):
        parts = [epoch(reader(records[0], kind, num_parts=count, part_index=at, **options)) for at in range(count)]
        assert sorted(label for part in parts for (label,), _ in part) == list(range(7))
    iterator = reader(records[0], kind, **options)
    assert epoch(iterator) != epoch(iterator)


@BOTH
def test_a_list_gives_the_labels(records, kind, tmp_path):
    path = tmp_path / "a.lst"
    path.write_text("".join(f"{100 + at}\t{at}.5\t-1\tbär {at}.png\r\n" for at in range(7)), "utf-16")
    assert epoch(reader(records[0], kind, path_imglist=path, label_width=2))[0] == (
        [[0.5, -1], [1.5, -1], [2.5, -1]],
        0,
    )
    with pytest.raises(FormatError, match=r"record .*it has 2 labels, but label_width is 1"):
        reader(records[0], kind, path_imglist=path).next()
    unfit = ["101\t1,5\ta.png", "101 1 a.png", "101\t1\t2\t", "\t1\t2\ta.png"]
    for line, cause in [("100\t1\ta.png", "appears twice"), *[(line, "expected an index") for line in unfit]]:
        path.write_text(f"100\t1\ta.png\n\n{line}\n")
        with pytest.raises(FormatError, match=rf"a\.lst, line 3: .*{cause}"):
            reader(records[0], kind, path_imglist=path)
    for text in ('"5"\t"1"\t"a.png"\t', ""):
        path.write_text(text)
        with pytest.raises(FormatError, match=r"a\.lst($| has)"):
            reader(records[0], kind, path_imglist=path).next()


@BOTH
def test_damage_names_the_record(kind, tmp_path):
    path, index = write_records(tmp_path, [*IMAGES[:4], jpeg(IMAGES[0])[:-30]])
    iterator = reader(path, kind, path_imgidx=index)
    iterator.next()
    with pytest.raises(FormatError, match=r"données\.rec, record 104 at byte \d+: the image is truncated"):
        iterator.next()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FormatError, match=r"données\.rec, record 4 at .*past the end"):
        reader(path, kind)


def test_the_last_batch(records):
    last = list(reader(records[0], round_batch=False))[-1]
    assert (last.pad, last.index.tolist(), last.data[0].asnumpy()[1:].any()) == (2, [106, 0, 0], False)
    assert epoch(reader(records[0], image.ImageIter, last_batch_handle="discard")) == PADDED[:2]
    rolling = reader(records[0], image.ImageIter, last_batch_handle="roll_over")
    assert [epoch(rolling), epoch(rolling)] == [PADDED[:2], [([6, 0, 1], 0), ([2, 3, 4], 0)]]
    rolling.hard_reset()
    assert epoch(rolling) == PADDED[:2]


def test_image_files_from_a_list(tmp_path):
    (tmp_path / "é.png").write_bytes(png(IMAGES[0]))
    rows = [[[1, 2], "é.png"], [3, 2**24 + 1, tmp_path / "é.png"]]
    options = {"imglist": rows, "path_root": tmp_path, "dtype": "int64"}
    batch = image.ImageIter(2, (3, 12, 16), 2, aug_list=[image.HorizontalFlipAug(1)], **options).next()
    assert batch.label[0].asnumpy().tolist() == [[1, 2], [3, 2**24 + 1]]
    assert_array_equal(batch.data[0].asnumpy()[1], PLANES[0, :, :, ::-1])
    with pytest.raises(MXNetError, match=r"é\.png: augmenting gave the shape"):
        image.ImageIter(2, (3, 4, 4), 2, aug_list=[], **options).next()


def test_fixed_changes(records):
    path, column = records[0], np.array([[[1]], [[2]], [[3]]])
    normalized = pixels(path, mean_r=1, mean_g=2, mean_b=3, std_r=1, std_g=2, std_b=3, scale=0.5, mirror=True)
    assert_allclose(normalized, (PLANES[..., ::-1] - column) / column / 2, 1e-6)
    assert_array_equal(pixels(path, data_shape=(3, 5, 6)), PLANES[:, :, 3:8, 5:11])
    margins = [(0, 0), (0, 0), (2, 2), (2, 2)]
    assert_array_equal(
        pixels(path, data_shape=(3, 16, 20), pad=2, fill_value=9), np.pad(PLANES, margins, constant_values=9)
    )
    halved = PLANES.reshape(7, 3, 6, 2, 8, 2).mean((3, 5))
    assert_allclose(pixels(path, data_shape=(3, 6, 8), resize=6, inter_method=9), halved, atol=0.5)
    assert_allclose(pixels(path, data_shape=(3, 6, 6), min_crop_size=12, max_crop_size=12), halved[..., 1:7], atol=0.5)
    assert_array_equal(pixels(path, data_shape=(3, 24, 32), inter_method=0), PLANES.repeat(2, 2).repeat(2, 3))
    assert_array_equal(pixels(path, rotate=180)[:, :, 1:, 1:], PLANES[:, :, :0:-1, :0:-1])
    scaled = pixels(path, data_shape=(3, 6, 8), min_random_scale=0.5, max_random_scale=0.5)
    assert_array_equal(scaled, PLANES[:, :, ::2, ::2])
    assert_array_equal(pixels(path, kind=io.ImageRecordUInt8Iter), PLANES.astype("uint8"), strict=True)


def test_channels_and_orientation(tmp_path):
    rgba = np.dstack([IMAGES[0], IMAGES[1, ..., 0]])
    path, _ = write_records(tmp_path, [rgba, IMAGES[0], rgba.astype("uint16") * 257, IMAGES[0, ..., 0]])
    out = pixels(path, data_shape=(4, 12, 16)).transpose(0, 2, 3, 1)
    assert_array_equal(out[:3], [rgba, np.dstack([IMAGES[0], np.full((12, 16), 255)]), rgba])
    assert_array_equal(pixels(path, data_shape=(1, 12, 16), mirror=True)[3, 0], IMAGES[0, :, ::-1, 0])
    upright, turned = pixels(write_records(tmp_path, [jpeg(IMAGES[0], turn) for turn in (1, 3)])[0])[:2]
    assert_array_equal(turned, upright[:, ::-1, ::-1])


def test_the_mean_image_is_computed_once(records, tmp_path):
    path = tmp_path / "mean.bin"
    assert_allclose(pixels(records[0], mean_img=path, mirror=True), (PLANES - PLANES.mean(0))[..., ::-1], atol=1e-4)
    nd.save(path, {"mean_img": nd.ones((3, 12, 16))})
    assert_array_equal(pixels(records[0], mean_img=path), PLANES - 1)
    with pytest.raises(FormatError, match=r"mean\.bin must hold one image of shape \(3, 4, 4\)"):
        pixels(records[0], mean_img=path, data_shape=(3, 4, 4))


RANDOM = [
    *[{name: 0.3} for name in ("brightness", "contrast", "saturation", "pca_noise", "max_random_contrast")],
    *[{name: 20} for name in ("random_h", "random_s", "random_l", "max_random_illumination", "max_rotate_angle")],
    {"max_shear_ratio": 0.3}, {"max_aspect_ratio": 0.3}, {"max_random_scale": 2}, {"rand_mirror": True},
    {"rand_crop": True, "pad": 2}, {"random_resized_crop": True, "min_random_area": 0.1},
    {"min_crop_size": 4, "max_crop_size": 9}, {"resize": 20, "inter_method": 10},
]  # fmt: skip


@pytest.mark.parametrize("options", RANDOM, ids=lambda options: next(iter(options)))
def test_random_changes_follow_the_seed_and_not_the_threads(records, options):
    options = {"batch_size": 35, **options}
    out = pixels(records[0], preprocess_threads=1, **options)
    assert_array_equal(pixels(records[0], preprocess_threads=4, seed=5, seed_aug=0, **options), out)
    assert not np.array_equal(pixels(records[0], seed=5, **options), out)
    assert np.ptp(out.reshape(5, -1), axis=0).mean() > 1
    assert out.mean() == pytest.approx(PLANES.mean(), rel=0.35)


def test_jitter_has_its_meaning(tmp_path):
    path, _ = write_records(tmp_path, [np.array([[[150, 100, 50], [50, 70, 90]]], "uint8")])
    x = np.array([[[150, 50]], [[100, 70]], [[50, 90]]])
    grey = np.tensordot([0.299, 0.587, 0.114], x, 1)
    for name, fixed in ("brightness", 0), ("contrast", grey.mean()), ("saturation", grey):
        out = pixels(path, data_shape=(3, 1, 2), batch_size=60, **{name: 0.5})
        factors = ((out - fixed) / (x - fixed))[:, 2, 0, 0]
        assert_allclose(out, fixed + factors[:, None, None, None] * (x - fixed), atol=2)
        assert 0.48 < factors.min() < 0.65 < 1.35 < factors.max() < 1.52


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_by_itself(records):
    iterator = reader(records[0])
    iterator.next()
    if not (child := os.fork()):
        code = 1
        try:
            code = epoch(iterator) != PADDED[1:]
        finally:
            os._exit(code)
    assert (os.waitpid(child, 0)[1], epoch(iterator)) == (0, PADDED[1:])


def test_getters_folders_and_a_module(records):
    iterator = reader(records[0].parent, data_name="x")
    assert isinstance(iterator, io.MXDataIter) and iterator.iter_next()
    assert (iterator.getdata().shape, iterator.getlabel().shape, iterator.getpad()) == ((3, 3, 12, 16), (3,), 0)
    module = mx.mod.Module(mx.sym.var("x") * 2, ["x"], [])
    module.bind(iterator.provide_data, for_training=False)
    module.init_params()
    assert_array_equal(module.predict(iterator).asnumpy(), 2 * PLANES)
    iterator.reset()
    iterator.debug_skip_load()
    assert [iterator.next().index[0] for _ in range(5)] == [100] * 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rand_miror": True}, "did you mean 'rand_mirror'"),
        ({"data_shape": (12, 16, 3)}, "data_shape must be"),
        ({"dtype": "uint8", "mean_r": 3}, "mean_r cannot be used"),
        ({"min_random_area": 0.5}, "without random_resized_crop"),
        ({"max_aspect_ratio": 1.33}, "give the range"),
        ({"part_index": 1}, "part_index must be"),
        ({"batch_size": None}, "batch_size must be"),
        ({"min_crop_size": 4, "max_crop_size": 13}, "record 0 .* below max_crop_size"),
        ({"kind": image.ImageIter, "aug_list": [], "rand_crop": True}, "would have no effect"),
        ({"kind": io.ImageDetRecordIter}, "record 0 .*a label must hold"),
        ({"kind": io.ImageDetRecordIter, "min_crop_scales": (0.1, 0.2)}, "num_crop_sampler is 1"),
    ],
)
def test_bad_options(records, options, cause):
    with pytest.raises(MXNetError, match=cause):
        reader(records[0], **options).next()


def test_detection_labels_are_padded(boxed):
    rows = reader(boxed, io.ImageDetRecordIter, label_pad_width=14, label_pad_value=-2).next().label[0].asnumpy()
    assert_allclose(rows, [[3, 12, 16, len(label), *label] + [-2] * (14 - len(label)) for label in BOX_LABELS])
    for mode, shape, size in (
        ("fit", (3, 90, 90), (60, 90)),
        ("shrink", (3, 90, 90), (40, 60)),
        ("shrink", (3, 9, 6), (4, 6)),
    ):
        batch = reader(boxed, io.ImageDetRecordIter, resize_mode=mode, data_shape=shape).next()
        assert tuple(batch.label[0].asnumpy()[0, 1:3]) == size
        assert_allclose(white_box(batch.data[0].asnumpy()[0].transpose(1, 2, 0)[: size[0], : size[1]]), BOX, atol=0.15)
    with pytest.raises(MXNetError, match="the longest label has 13"):
        reader(boxed, io.ImageDetRecordIter, label_pad_width=12)


@pytest.mark.parametrize("mode", ["center", "overlap"])
def test_detection_boxes_follow_their_pixels(boxed, mode):
    options = {"rand_mirror_prob": 0.5, "rand_pad_prob": 0.5, "max_pad_scale": 2, "rand_crop_prob": 0.8}
    options |= {"num_crop_sampler": 2, "min_crop_scales": (0.3, 0.5), "min_crop_overlaps": 0.3, "crop_emit_mode": mode}
    options |= {"min_crop_aspect_ratios": 0.5, "max_crop_aspect_ratios": 2}
    options |= {"random_hue_prob": 1, "max_random_hue": 9, "random_contrast_prob": 1, "max_random_contrast": 0.05}
    batch = reader(boxed, io.ImageDetRecordIter, batch_size=90, data_shape=(3, 80, 80), **options).next()
    boxes = batch.label[0].asnumpy()[::3, 8:12]
    assert_allclose([white_box(x) for x in batch.data[0].asnumpy()[::3].transpose(0, 2, 3, 1)], boxes, atol=0.04)
    assert len(np.unique(boxes, axis=0)) > 20


def test_detection_crops_keep_their_limits(boxed):
    options = {"rand_crop_prob": 1, "max_crop_trials": 500, "min_crop_sample_coverages": 0.7, "batch_size": 30}
    boxes = reader(boxed, io.ImageDetRecordIter, **options).next().label[0].asnumpy()[::3, 8:12]
    assert ((boxes[:, 2:] - boxes[:, :2]).prod(1) >= 0.699).all()


def test_image_det_iter(boxed, tmp_path):
    iterator = reader(boxed, image.ImageDetIter, mean=True, std=True)
    assert iterator.provide_label == [("label", (3, 2, 5))]
    wanted = [[[1, *BOX], [-1] * 5], [[2, *BOX], [4, *BOX]], [[-1] * 5] * 2]
    assert_allclose(iterator.next().label[0].asnumpy(), wanted)
    other = reader(write_records(tmp_path, [marked(BOX)], [[2, 5, *[1, *BOX] * 4]])[0], image.ImageDetIter)
    assert iterator.sync_label_shape(other) is other
    iterator.reshape(data_shape=(3, 40, 60))
    iterator.reset()
    batch = iterator.next()
    assert (batch.data[0].shape, batch.label[0].shape) == ((3, 3, 40, 60), (3, 4, 5))
    with pytest.raises(MXNetError, match="4 or more"):
        iterator.reshape(label_shape=(3, 5))
    iterator.reset()
    first, _, unmarked = iterator.draw_next((0, 0, 255), 1, mean=True, std=True, id2labels={2: "two"})
    assert_array_equal(unmarked, marked(BOX))
    assert first[10, 20].tolist() == [0, 0, 255]


def test_mnist_iter(tmp_path):
    paths = {"image": tmp_path / "images", "label": tmp_path / "labels"}
    paths["image"].write_bytes(idx_bytes(IMAGES[..., 0]))
    paths["label"].write_bytes(idx_bytes(np.arange(7)))
    iterator = io.MNISTIter(**paths, batch_size=3, shuffle=False)
    assert [epoch(iterator), epoch(iterator)] == [PADDED[:2], PADDED[:2]]
    assert_array_equal(iterator.next().data[0].asnumpy(), PLANES[:3, :1] / 256, strict=True)
    batch = io.MNISTIter(**paths, batch_size=4, flat=True, num_parts=2, part_index=1, seed=2).next()
    order = batch.label[0].asnumpy().astype(int).tolist()
    assert sorted(order) == [3, 4, 5, 6] != order
    assert_array_equal(batch.data[0].asnumpy(), PLANES[order, 0].reshape(4, -1) / 256)
