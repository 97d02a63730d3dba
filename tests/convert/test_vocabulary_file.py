import json
import unicodedata

import pytest

from embserve.convert.vocabulary_file import Source, read_entries
from embserve.errors import ModelError

CLEAN = {"Drama": 0, "Été": 1, "Sci-Fi": 2}


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="txt", rows=3, **options):
        path = tmp_path / f"entries.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_entries(Source(path, ("genres", "t_genre"), rows=rows, **options)).ids

    return read


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ("Drama\nÉté\nSci-Fi", "txt"),
        ("\ufeffDrama\r\nÉté\r\nSci-Fi\r\n\r\n \r\n", "txt"),
        ("Drama\rÉté\rSci-Fi\r", "txt"),
        ("Drama\nÉté\nSci-Fi\n".encode("utf-16"), "txt"),
        ("Drama\nÉté\nSci-Fi\n".encode("cp1252"), "txt"),
        (unicodedata.normalize("NFD", "Drama \nÉté\nSci-Fi\n"), "txt"),
        ("Genre\nDrama\nÉté\nSci-Fi\n", "txt"),
        ("value\nDrama\nÉté\nSci-Fi\n", "txt"),
        ('\ufeff"genre_name"\r\n"Drama"\r\nÉté\r\nSci-Fi\r\n\r\n', "csv"),
        ("Drama\nÉté\nSci-Fi\n", "csv"),
        (",genre\n0,Drama\n1,Été\n2,Sci-Fi\n", "csv"),
        ("token;id\nSci-Fi;2\nDrama;0\nÉté;1\n;\n", "csv"),
        ("genre,index,\nSci-Fi,2,\nDrama,0,\nÉté,1,\n", "csv"),
        ("genre,genre_idx,share\nSci-Fi,2,.1\nDrama,0,.5\nÉté,1,.4\n", "csv"),
        ("1,Été\n0,Drama\n2,Sci-Fi\n", "csv"),
        ("count\tgenre\tshare\n9\tDrama\t.5\n7\tÉté\t.3\n7\tSci-Fi\t.2\n", "tsv"),
        ("\ufeff" + json.dumps(list(CLEAN)), "json"),
        ('{"Sci-Fi": 2, "Drama": 0.0, "Été": "1"}', "json"),
        ('{"2": "Sci-Fi", "0": "Drama", "1": "Été"}', "json"),
    ],
)
def test_ordinary_files_read_like_a_clean_one(read, content, suffix):
    ids = read(content, suffix)
    assert {entry: ids[entry] for entry in CLEAN} == CLEAN
    assert set(ids.values()) == {0, 1, 2}


def test_whole_numbers_have_one_spelling_and_codes_keep_theirs(read):
    assert read(f"userId\n17.0\n-4\n{2**64 - 1}\n") == {"17": 0, "-4": 1, str(2**64 - 1): 2}
    assert read("[17, 3.0]", "json", first_id=1) == {"17": 1, "3": 2}
    assert read("01234\n1234\n") == {"01234": 0, "1234": 1}
    assert read("<unk>\n5\n6\n") == {"<unk>": 0, "5": 1, "6": 2}


@pytest.mark.parametrize(
    ("content", "suffix", "options", "message"),
    [
        ("a\nb\na\n", "txt", {}, "line 3 repeats 'a' from line 1"),
        ("7\n7.0\n", "txt", {}, "line 2 repeats '7' from line 1"),
        ('[\n"a",\n"b,",\n"a"]', "json", {}, "line 4 repeats 'a' from line 2"),
        ('{"a": 0,\n"a": 1}', "json", {}, "line 2 repeats 'a' from line 1"),
        ("a\n\nb\n", "txt", {}, "line 2 is blank"),
        ("genre\na\n\nb\n", "csv", {}, "line 3 is blank"),
        ("a\nb\nc\nd\n", "txt", {}, "line 4 would be row 3, .* 0 to 2"),
        ("a\nb\nc\n", "txt", {"first_id": 1}, "line 3 would be row 3"),
        ("guest\nu1\nu2\n", "txt", {}, "line 1, 'guest', may be a header"),
        ("word\nthe\nof\n", "txt", {}, "line 1, 'word', may be a header"),
        ("kind\na\nb\n", "csv", {"rows": 9}, "line 1, 'kind', may be a header"),
        ("ID\nIN\nUS\n", "txt", {"rows": 4}, "line 1, 'ID', may be a header"),
        ("genre\nadmin\nguest\n", "txt", {}, "line 1, 'genre', may be a header"),
        ("# 2019\na\nb\n", "txt", {}, "line 1, '# 2019', may be a header"),
        ("0\na\nb\n", "csv", {}, "line 1, '0', may be a header"),
        ("sku,title\nA1,x\nB2,y\n", "csv", {"column": 0}, "line 1, 'sku', may be a header"),
        ("genre,n,title\na,1,x\nb,0,y\n", "csv", {}, "which `id_column`"),
        ("id,genre\n1,a\n2,b\n", "csv", {"first_id": 1}, "already start at 1"),
        ('{"3": "0", "1": "1"}', "json", {}, "both numbers"),
        ("a,523\nb,17\n", "csv", {}, "which `column`"),
        ("genre,id\na,7\nb,5\n", "csv", {"rows": 9}, "which `id_column`"),
        ("genre,row\na,0\nb\n", "csv", {}, "line 3 has 1 fields"),
        ("genre,row\na,0\nb,x\n", "csv", {}, "line 3: 'x' is not a row's number"),
        ("genre\na\n", "csv", {"column": "gnere"}, "did you mean 'genre'"),
        ('["a",\nnull]', "json", {}, "line 2: 'None' is not a string"),
        ('["a",', "json", {}, "line 1 column 6"),
        ("é\n".encode() + b"\xff\n", "txt", {}, "line 2 is not valid text"),
        ("\n\n", "txt", {}, "no entry"),
        ("", "csv", {}, "no entry"),
    ],
)
def test_an_ambiguous_file_is_refused_by_line(read, content, suffix, options, message):
    with pytest.raises(ModelError, match=message):
        read(content, suffix, **options)


def test_spare_rows_are_pointed_out(read, caplog):
    assert read("ANDROID\nIOS\n") == {"ANDROID": 0, "IOS": 1}
    assert "line 1, 'ANDROID', is row 0" in caplog.text


def test_the_spec_settles_what_the_file_leaves_open(read):
    assert read("guest\nu1\nu2\n", header=False) == {"guest": 0, "u1": 1, "u2": 2}
    assert read("guest\nu1\nu2\n", header=True) == {"u1": 0, "u2": 1}
    assert read("a,523\nb,17\n", "csv", column=0, header=False) == {"a": 0, "b": 1}
    assert read("genre,id\na,7\nb,5\n", "csv", rows=9, id_column="id") == {"a": 7, "b": 5}
