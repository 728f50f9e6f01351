"""No class is renumbered silently."""

import pytest
from helpers import write
from packing_helpers import labels_by_key, played, samples_in, write_images, write_table

import streamtta
from streamtta import InputError, pack
from streamtta.shards.samples import Samples

NFC, NFD = "caf\xe9", "cafe\u0301"


@pytest.mark.parametrize("layout", ["folders", "strings", "declared"])
@pytest.mark.parametrize(("order", "label_of_2"), [(None, 4), ("alphabetical", 4), ("numeric", 2)])
def test_numbered_classes_have_two_orders(layout, order, label_of_2):
    names = sorted(map(str, range(12)))
    if layout == "folders":
        write_images(*(f"d/{name}/a.png" for name in names))
    elif layout == "strings":
        write_table("d/t.parquet", names)
    else:
        write_table("d/t.parquet", range(12), names)
    pack("d", "out", class_order=order)
    samples = samples_in("out")
    assert samples.labels[names.index("2")] == samples.class_names.index("2") == label_of_2
    assert samples.has_fixed_numbering is (order is not None)


def test_numeric_order_keeps_each_folders_own_number():
    write_images("d/1/a.png", "d/2/a.png", "d/5/a.png")
    pack("d", "out", class_order="numeric", first_label=1)
    assert labels_by_key("out") == {"1/a": 0, "2/a": 1, "5/a": 4}


def test_numeric_order_sorts_other_names_naturally():
    write_images("d/c10/a.png", "d/c9/a.png")
    pack("d", "out", class_order="numeric")
    assert labels_by_key("out") == {"c9/a": 0, "c10/a": 1}


def test_first_label_shifts_labels_that_count_from_1():
    pack(write_table("t.parquet", [1, 2]), "out", first_label=1)
    assert played()[0].labels.tolist() == [0, 1]


def test_labels_from_1_to_the_number_of_listed_classes_count_from_1():
    pack(write_table("t.parquet", [1, 2]), "out", classes=write("classes.txt", "cat\ndog"))
    assert played()[0].labels.tolist() == [0, 1]


def test_labels_that_may_count_from_0_or_from_1_are_refused():
    with pytest.raises(InputError, match="say which with --first-label"):
        pack(write_table("t.parquet", [1, 2]), "out", classes=write("classes.txt", "cat\ndog\nowl"))


def test_domains_packed_with_different_classes_are_refused():
    write_images("a/cat/1.png", "a/dog/1.png", "b/dog/1.png")
    pack("a", "packed/a")
    pack("b", "packed/b")
    stream = {"root": "packed", "domains": {n: {"shards": n} for n in "ab"}, "sequence": ["a", "b"]}
    with pytest.raises(InputError, match="class 0 is 'cat' in domain 'a', but 'dog' in domain 'b'"):
        streamtta.batches({"stream": stream})


def test_a_list_of_classes_numbers_a_domain_that_lacks_some():
    write_images("d/dog/1.png")
    pack("d", "out", classes=write("classes.txt", "cat\ndog\n"))
    assert labels_by_key("out") == {"dog/1": 1}


def test_two_unicode_spellings_of_a_class_are_one_class():
    write_images(f"d/linux/{NFC}/a.png", f"d/mac/{NFD}/a.png")
    pack("d", "out")
    assert [batch.labels.tolist() for batch in played()] == [[0], [0]]


def test_two_unicode_spellings_agree_between_domains_packed_apart():
    write_images(f"linux/{NFC}/a.png", f"mac/{NFD}/a.png")
    pack("linux", "one")
    pack("mac", "other")
    assert Samples(["one", "other"], ".").class_names == (NFC,)


def test_a_list_of_classes_matches_either_unicode_spelling():
    write_images(f"mac/{NFD}/a.png")
    pack("mac", "out", classes=write("classes.txt", f"tea\n{NFC}"))
    assert labels_by_key("out") == {f"{NFD}/a": 1}
