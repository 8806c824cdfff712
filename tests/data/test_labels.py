import numpy
import pytest

from tests.support.programs import BOXES, LINES, NAMES, XML
from yolo_kernels.data.labels import find_labels, read_labels


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="a.txt", size=(64, 48)):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows, repairs = read_labels(tmp_path / name, NAMES, size)
        return rows, [repair.removeprefix(f"{tmp_path / name}, ") for repair in repairs]

    return write_and_read


@pytest.mark.parametrize(
    ("content", "repairs"),
    [
        (LINES, []),
        (LINES.replace("\n", "\r\n"), []),
        (LINES.replace("\n", "\r"), []),
        ("\ufeff" + LINES, []),
        (LINES.replace(" ", "\t"), []),
        ("\n" + LINES.replace("\n", "  \n\n").rstrip(), []),
        (LINES.replace("\n1 ", "\n1.0 "), []),
        (LINES.replace("0.25", "2.5e-01"), []),
        (LINES + LINES, ["line 3: dropped a repeat of line 1", "line 4: dropped a repeat of line 2"]),
        (LINES + "0 0.5 0.5 0 0.1", ["line 3: dropped a box that has no area inside the picture"]),
        (
            LINES.replace("0.25 0.5 0.25 0.5", "0.125 0.3 0.2 0.25 0.375 0.5 0.3 0.75"),
            ["line 1: replaced a polygon by the box around it"],
        ),
    ],
)
def test_text_as_tools_save_it(content, repairs, read):
    rows, reported = read(content)
    assert (rows.tolist(), reported) == (BOXES.tolist(), repairs)


def test_a_box_just_over_the_edge_is_clipped(read):
    rows, repairs = read("1 0.5 0.5 1.0021 0.5")
    assert (rows.tolist(), repairs) == ([[1, 0, 0.25, 1, 0.75]], ["line 1: clipped the box to the picture"])


def test_an_empty_file_has_no_boxes(read):
    assert read("")[0].shape == (0, 5)


def test_the_published_example(read):
    corners = read("0 0.770336 0.489695 0.335891 0.697559")[0][0, 1:] * (640, 426, 640, 426)
    numpy.testing.assert_allclose(corners, [385.52992, 60.030003, 600.50016, 357.190137], atol=1e-3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"0 0.5 0.5 0.1", "found 4 values"),
        (b"0 0.5 0.5 0.1 0.1 0.9", "found 6 values"),
        (b"0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", "2 is not from 0 to 1.*`kpt_shape`"),
        (b"0 .5 .5 .2 .2 .4 .4 1 .6 .6 1 0 0 0 .5 .4 1", "every third value is 0 or 1.*`kpt_shape`"),
        (b"2 0.5 0.5 0.1 0.1", "the class is 2, not a whole number from 0 to 1"),
        (b"-1 0.5 0.5 0.1 0.1", "the class is -1"),
        (b"0.5 0.5 0.5 0.1 0.1", "the class is 0.5"),
        (b"chat 0.5 0.5 0.1 0.1", "'chat' is not a finite number"),
        (b"0 nan 0.5 0.1 0.1", "'nan' is not a finite number"),
        (b"0 0,5 0,5 0,1 0,1", "write decimals with a point"),
        (b"0 320 240 10 10", "320 is not from 0 to 1"),
        (b"0 0.5 0.5 -0.01 0.1", "negative width or height"),
        (b"0 0.5\xa00.5 0.1 0.1", "not UTF-8"),
    ],
)
def test_a_bad_line(line, cause, read):
    with pytest.raises(ValueError, match=rf"a\.txt, line 4: .*{cause}"):
        read(LINES.encode() + b"\n" + line)


@pytest.mark.parametrize(
    "content",
    [
        XML,
        "\ufeff" + XML.replace("\n", "\r\n"),
        XML.encode("utf-16"),
        ('<?xml version="1.0" encoding="ISO-8859-1"?>' + XML).encode("latin-1"),
        XML.replace("<annotation>", '<annotation xmlns="urn:voc">'),
        XML.replace(">8<", "> <!-- checked -->8.0\n<").replace(">chat<", "> chat <"),
        XML.replace(">64<", ">0<"),
        XML.replace("<size><width>64</width><height>48</height></size>", ""),
        XML.replace("<name>chat", "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><name>chat"),
    ],
)
def test_xml_as_tools_save_it(content, read):
    rows, repairs = read(content, "a.xml")
    assert (rows.tolist(), repairs) == (BOXES.tolist(), [])


def test_xml_of_a_picture_that_was_resized_or_turned(read):
    assert read(XML, "a.xml", size=(640, 480))[0].tolist() == BOXES.tolist()
    with pytest.raises(ValueError, match=r"a\.xml, line 2: .* 64 x 48, but it is 48 x 64 as viewed"):
        read(XML, "a.xml", size=(48, 64))


def test_a_difficult_object_is_left_out(read):
    rows, repairs = read(XML.replace("<difficult>0", "<difficult>1"), "a.xml")
    assert (rows.tolist(), repairs) == (
        BOXES[:1].tolist(),
        ["line 5: dropped a box that is marked as difficult"],
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("chèvre", "chien", "line 5: the class 'chien' is not among"),
        ("<xmax>56</xmax>", "", "line 5: the object has no <xmax>"),
        (">56<", ">wide<", "line 5: 'wide' is not a finite number"),
        (">56<", ">20<", "line 5: the box has a negative width"),
        (">56<", ">560<", "line 5: the box reaches far outside the picture of 64 x 48"),
        ("56</xmax>", "56</xmin>", "line 6: not valid XML"),
        ("annotation", "svg", "line 2: VOC XML starts with <annotation>, not <svg>"),
        (XML, "", "line 1: not valid XML"),
    ],
)
def test_bad_xml(old, new, message, read):
    with pytest.raises(ValueError, match=rf"a\.xml, {message}"):
        read(XML.replace(old, new), "a.xml")


@pytest.mark.parametrize(
    ("picture", "labels"),
    [
        ("images/set/images/train/a.b.JPG", "images/set/labels/train/a.b.txt"),
        ("JPEGImages/a.jpg", "Annotations/a.xml"),
        ("images/a.jpg", "labels/a.xml"),
        ("images/a.jpg", "images/a.txt"),
        ("photos/a.jpg", "photos/a.xml"),
    ],
)
def test_where_labels_are_found(picture, labels, tmp_path):
    assert find_labels(tmp_path / picture) is None
    (tmp_path / labels).parent.mkdir(parents=True)
    (tmp_path / labels).touch()
    assert find_labels(tmp_path / picture) == tmp_path / labels
