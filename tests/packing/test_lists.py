"""List files give a path and a class number on each line."""

import pytest
from helpers import encoded, write
from packing_helpers import contents, labels_by_key, samples_in, write_images

from streamtta import InputError, pack


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("real/zebra/a b.png 0\nreal/ant/c.png 1\n", 0),
        ("\ufeffreal/zebra/a b.png\t0\r\n\r\nreal\\ant\\c.png  1", 0),
        ("real/zebra/a b.png,0\nreal/ant/c.png, 1.0\n", 0),
        ('File name;Label;\r\n"real/zebra/a b.png";"0";\r\n;;\r\nreal/ant/c.png;1;', 0),
        ("real/zebra/a b.png 1\nreal/ant/c.png 2\n", 1),
    ],
)
def test_list_files_keep_their_own_class_numbers(text, first):
    write_images("real/zebra/a b.png", "real/ant/c.png")
    pack(write("real_list.txt", text), "out", first_label=first)
    expected = [("real/zebra/a b", 0, encoded(0)), ("real/ant/c", 1, encoded(1))]
    assert samples_in("out").class_names == ("zebra", "ant")
    assert contents("out") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/a.png 0\n./cat/a.png 1", "list.txt:2 gives ./cat/a.png the label 1, and list.txt:1"),
        ("cat/a.png 0\ncat/a.png 0", "list.txt:2 repeats list.txt:1"),
        ("dog/a.png 0\ncat/a.png 1", "gives dog/a.png the label 0, but with --classes 'dog' is 1"),
    ],
)
def test_a_list_that_repeats_or_contradicts_itself_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        pack(write("list.txt", text), "out", classes=write("classes.txt", "cat\ndog"))


def test_several_files_of_paths_and_numbers_make_a_domain_each():
    write_images("im/a.png", "im/b.png")
    files = [write(f"{name}.csv", f"path,label\nim/{name}.png,0") for name in "ab"]
    assert pack(files, "out") == {"a": 1, "b": 1}


def test_a_path_above_the_list_gives_a_key_without_dots():
    write_images("x.png")
    pack(write("lists/list.txt", "../x.png 0"), "out")
    assert labels_by_key("out") == {"__/x": 0}
