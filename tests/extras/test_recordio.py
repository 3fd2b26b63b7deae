import copy
import os
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbtensor.recordio import MXIndexedRecordIO, MXRecordIO
from numpy.testing import assert_array_equal

from image_files import picture, write_records
from nbtensor import MXNetError, gluon, nd, recordio
from nbtensor.core.errors import FormatError

GOLDEN = Path(__file__).parents[1] / "golden" / "records-1"  # written by MXNet 1.9.1
MAGIC = bytes.fromhex("0a23d7ce")
RECORDS = [b"first record", b"second", b"the third"]


@pytest.fixture
def paths(tmp_path):
    with MXIndexedRecordIO(tmp_path / "é.idx", tmp_path / "é.rec", "w") as writer:
        for key, record in enumerate(RECORDS):
            writer.write_idx(key, record)
    return tmp_path / "é.idx", tmp_path / "é.rec"


def test_mxnets_file_is_read_and_written_again_byte_for_byte(tmp_path):
    reader = MXIndexedRecordIO(GOLDEN / "sample.idx", GOLDEN / "sample.rec", "r")
    records = {7: b"abcde", 3: b"", 4: b"abcd" + MAGIC + b"x" + MAGIC + b"yyy" + MAGIC}
    records |= {5: recordio.pack((9, 1.5, 2, 3), b"x"), 6: recordio.pack((0, nd.array([1, 2]), 2**40, 0), b"")}
    records[8] = reader.read_idx(8)
    assert [(key, reader.read_idx(key)) for key in reader.keys] == list(records.items())
    assert recordio.unpack(records[5]) == ((0, 1.5, 2, 3), b"x")
    header, image = recordio.unpack_img(records[8])
    assert header.label == 4
    assert_array_equal(image, np.arange(18).reshape(2, 3, 3))
    with MXIndexedRecordIO(tmp_path / "sample.idx", tmp_path / "sample.rec", "w") as writer:
        for key, record in records.items():
            writer.write_idx(key, record)
    for name in ("sample.idx", "sample.rec"):
        assert (tmp_path / name).read_bytes() == (GOLDEN / name).read_bytes()


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from([MAGIC, MAGIC[:2], b"a", b"bcd", bytes(4)]), max_size=8).map(b"".join)))
def test_any_records_come_back(tmp_path, records):
    with MXRecordIO(tmp_path / "a.rec", "w") as writer:
        for record in records:
            writer.write(record)
    assert list(iter(MXRecordIO(tmp_path / "a.rec", "r").read, None)) == records


def test_reading_goes_on_after_a_seek_and_in_copies(paths):
    reader = MXIndexedRecordIO(*paths, "r")
    reader.seek(1)
    for one in (pickle.loads(pickle.dumps(reader)), copy.copy(reader), reader):
        assert list(iter(one.read, None)) == RECORDS[1:]
    reader.reset()
    assert reader.read() == RECORDS[0]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(reader.read_idx, [0, 1, 2] * 50)) == RECORDS * 50
    with pytest.raises(KeyError, match=r"é\.idx has no key 5"):
        reader.read_idx(5)
    reader.close()
    with pytest.raises(MXNetError, match="is closed"):
        reader.read()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_disturbs_neither_reader_nor_writer(paths, tmp_path):
    reader, writer = MXRecordIO(paths[1], "r"), MXRecordIO(tmp_path / "new.rec", "w")
    reader.read()
    writer.write(b"once")
    if not (child := os.fork()):
        code = 1
        try:
            for change in (lambda: writer.write(b"child"), writer.reset):
                with pytest.raises(MXNetError, match="only the process"):
                    change()
            writer.close()
            code = list(iter(reader.read, None)) != RECORDS[1:]
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert reader.read() == RECORDS[1]
    with pytest.raises(MXNetError, match="cannot be pickled"):
        pickle.dumps(writer)
    assert list(iter(MXRecordIO(writer.uri, "r").read, None)) == [b"once"]


def test_every_truncation_names_the_file_and_the_record(paths):
    whole, starts = paths[1].read_bytes(), [0, 20, 36]
    for length in range(len(whole)):
        paths[1].write_bytes(whole[:length])
        last = np.searchsorted(starts, length, "right") - 1
        with pytest.raises(FormatError, match=rf"é\.rec, record {last} at byte {starts[last]}: .*truncated"):
            MXIndexedRecordIO(*paths, "r").read_idx(int(last))
        if length not in starts:
            with pytest.raises(FormatError, match=rf"record {last} at"):
                list(iter(MXRecordIO(paths[1], "r").read, None))
    paths[1].write_bytes(whole[:36])
    with pytest.raises(FormatError, match="truncated"):
        MXIndexedRecordIO(*paths, "r").seek(2)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (MAGIC + struct.pack("<I", 2**29 - 1), "536870911 bytes goes past the end"),
        (MAGIC + struct.pack("<I", 2), "its length is damaged"),
        (MAGIC + struct.pack("<I", 3 << 29 | 6), "no record starts there"),
        (bytes(8), "no record starts there"),
        (MAGIC + struct.pack("<I", 12), "its length is damaged"),
    ],
)
def test_a_damaged_frame_is_refused(paths, frame, cause):
    whole = paths[1].read_bytes()
    paths[1].write_bytes(whole[:20] + frame + whole[28:])
    with pytest.raises(FormatError, match=f"record 1 at byte 20: .*{cause}"):
        MXIndexedRecordIO(*paths, "r").read_idx(1)


def test_a_damaged_magic_number_spares_the_other_records(paths):
    whole = paths[1].read_bytes()
    paths[1].write_bytes(whole[:20] + b"X" + whole[21:])
    reader = MXIndexedRecordIO(*paths, "r")
    assert reader.read() == RECORDS[0]
    with pytest.raises(FormatError, match="record 1 at byte 20"):
        reader.read()
    assert reader.read_idx(2) == RECORDS[2]
    paths[0].write_text("")
    with pytest.raises(FormatError, match=r"é\.idx is empty"):
        gluon.data.RecordFileDataset(paths[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_from_windows(paths, encoding):
    paths[0].write_bytes("0\t0\r\n\r\n 1\t20 \r\n2\t36".encode(encoding))
    assert list(gluon.data.RecordFileDataset(paths[1])) == RECORDS


@pytest.mark.parametrize(("line", "cause"), [("1", "a tab"), ("1\t-4", "a tab"), ("0\t20", "twice"), ("a\t20", "'a'")])
def test_a_bad_index_names_the_line(paths, line, cause):
    paths[0].write_text(f"0\t0\n{line}\n")
    with pytest.raises(FormatError, match=rf"é\.idx, line 2: .*{cause}"):
        MXIndexedRecordIO(*paths, "r")


def test_bad_writes_change_nothing(paths, tmp_path):
    with pytest.raises(FileNotFoundError):
        MXIndexedRecordIO(tmp_path / "absent" / "a.idx", paths[1], "w")
    assert MXRecordIO(paths[1], "r").read() == RECORDS[0]
    with MXIndexedRecordIO(*paths, "w", key_type=str) as writer:
        writer.write_idx("a b", b"kept")
        too_long = np.broadcast_to(np.uint8(0), 2**29)
        for key, record, cause in (
            ("a b", b"", "already"),
            ("x\ty", b"", "hold"),
            ("c", "", "bytes"),
            ("c", too_long, "most"),
        ):
            with pytest.raises(MXNetError, match=cause):
                writer.write_idx(key, record)
    reader = MXIndexedRecordIO(*paths, "r", key_type=str)
    assert (reader.keys, list(iter(reader.read, None))) == (["a b"], [b"kept"])


def test_packed_images_and_bad_headers():
    image = picture()
    assert_array_equal(recordio.unpack_img(recordio.pack_img((0, 1, 0, 0), image, img_fmt=".png"))[1], image)
    coarse, fine = (recordio.pack_img((0, 1, 0, 0), image, quality) for quality in (10, 95))
    assert len(coarse) < len(fine)
    assert recordio.unpack_img(fine, 0)[1].shape == (12, 16)
    for record, cause in (b"short", "too few"), (b"\xff" * 30, "4294967295 labels"), (fine[:-40], "truncated"):
        with pytest.raises(FormatError, match=cause):
            recordio.unpack_img(record)
    with pytest.raises(MXNetError, match=r"as \.nope"):
        recordio.pack_img((0, 1, 0, 0), image, img_fmt=".nope")


def test_workers_share_a_dataset(tmp_path):
    images = [picture(seed=seed) for seed in range(8)]
    dataset = pickle.loads(pickle.dumps(gluon.data.vision.ImageRecordDataset(write_records(tmp_path, images)[0])))
    data, labels = zip(*gluon.data.DataLoader(dataset, 2, num_workers=2), strict=True)
    assert_array_equal(nd.concat(*data, dim=0).asnumpy(), images)
    assert nd.concat(*labels, dim=0).asnumpy().tolist() == list(range(8))
