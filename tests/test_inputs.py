import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

from torchbnp.inputs import as_table, read_table

CLEAN = np.array([[1.0, 0.0], [3.0, 1.0], [5.0, 1.0]])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        CLEAN.tolist(),
        list(CLEAN),
        list(torch.tensor(CLEAN)),
        CLEAN.astype(np.uint8),
        CLEAN.astype(np.float16),
        CLEAN.astype(">f8"),
        CLEAN.astype(object),
        CLEAN[::-1].copy()[::-1],
        np.asfortranarray(CLEAN),
        read_only(CLEAN),
        torch.tensor(CLEAN, dtype=torch.bfloat16),
        pd.DataFrame(CLEAN, index=["x", "x", "z"]),
        pd.DataFrame({"a": pd.array([1, 3, 5], "Int64"), "b": pd.array([False, True, True])}),
        pd.DataFrame(CLEAN).astype("Float64"),
        pd.DataFrame(CLEAN).astype(object),
        pl.DataFrame({"a": [1, 3, 5], "b": [False, True, True]}),
    ],
)
def test_data_as_people_hold_it_reads_as_the_clean_array(data):
    np.testing.assert_array_equal(as_table(data).values, CLEAN)


def test_floats_are_not_copied():
    assert as_table(CLEAN).values.data_ptr() == CLEAN.ctypes.data


def test_dates_are_unix_seconds():
    naive = pd.Series(pd.to_datetime(["1970-01-02", "2001-09-09 01:46:40"], format="ISO8601"))
    zoned = naive.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for data in (
        naive,
        zoned,
        pd.DatetimeIndex(zoned),
        naive.to_numpy(),
        pl.Series(naive.to_numpy()),
    ):
        assert as_table(data).values.flatten().tolist() == [86400, 1e9]
    for data in (
        pl.Series([dt.date(1970, 1, 2)]),
        [dt.date(1970, 1, 2)],
        pd.Series([pd.Timedelta(days=1)]),
    ):
        assert as_table(data).values.item() == 86400


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(CLEAN, columns=["a", "b"])
    np.testing.assert_array_equal(as_table(frame[["b", "a"]], columns=("a", "b")).values, CLEAN)
    with pytest.raises(ValueError, match=r"missing \['c'\], unexpected \['b'\]"):
        as_table(frame, columns=("a", "c"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"a": [1.0, 2], "b": ["1,5", "2"]}), "column 'b'.*text: '1,5'"),
        (pd.DataFrame({"a": pd.Categorical([1, 2])}), "column 'a'.*categorical"),
        (pd.DataFrame({"a": pd.array([1, pd.NA], "Int64")}), "missing value.*row 1, column 'a'"),
        (pl.DataFrame({"a": [1.0, None]}), "missing value.*row 1, column 'a'"),
        (np.ma.masked_equal(CLEAN, 3), "missing value.*row 1, column 0"),
        ([1, None], "missing value"),
        ([[1, 2], [3]], "differ in length"),
        (np.array([1j]), "complex"),
        (scipy.sparse.eye(2), "sparse"),
        (3.0, "must have shape"),
    ],
)
def test_bad_data_names_its_cause(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_table(data)


def test_a_memory_map_with_gaps_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[1, np.nan], [2, 3]], np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    values, _, has_gaps = read_table(mapped)
    assert has_gaps
    assert values.data_ptr() == mapped.ctypes.data


def test_labels_get_codes_and_blank_text_is_a_gap():
    frame = pd.DataFrame(
        {
            "text": ["b", " ", "a"],
            "sizes": pd.Categorical([30, 10, None], categories=[30, 20, 10]),
            "flags": [True, None, False],
            "ages": ["18-24", "25-34", "18-24"],
        }
    )
    values, schema, _ = read_table(frame)
    np.testing.assert_array_equal(values, [[1, 0, 1, 0], [np.nan, 2, np.nan, 1], [0, np.nan, 0, 0]])
    assert schema.labels == {0: ("a", "b"), 1: (30, 20, 10), 3: ("18-24", "25-34")}
    assert (schema.booleans, schema.doubts) == ((2,), {})
