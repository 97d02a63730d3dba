import json
import unicodedata

import pytest

from embserve.convert.spec.vocabulary_source import Source, read_entries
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
        (",genre,idx\n0,Sci-Fi,2\n1,Drama,0\n2,Été,1\n", "csv"),
        (",genre,genre_idx\n1,Sci-Fi,2\n2,Drama,0\n0,Été,1\n", "csv"),
        (",0\nSci-Fi,2\nDrama,0\nÉté,1\n", "csv"),
        ("Sci-Fi\t2\nDrama\t0\n\nÉté\t1\n", "txt"),
        ("genre,row\nSci-Fi,2.0\nDrama,00\nÉté, 1\n", "csv"),
        ("genre;share\nDrama;0,5\nÉté;0,3\nSci-Fi;0,2\n", "csv"),
        ("\n\nDrama\n\nÉté\nSci-Fi\n", "txt"),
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
    assert read("genreId\n5\n9\n") == {"5": 0, "9": 1}
    assert read("20°C\n25°C\n".encode("cp1252"))["25°C"] == 1
    assert read("01234\n1234\n") == {"01234": 0, "1234": 1}
    assert read("<unk>\n5\n6\n") == {"<unk>": 0, "5": 1, "6": 2}


@pytest.mark.parametrize(
    "spelt", ["1001.0", "1,001", "1 001", "1.001", "1.001,00", "1001,0", "1.001000000000000e+03"]
)
@pytest.mark.parametrize("first", ["<pad>", "7", "u7"])
def test_a_number_is_found_however_it_was_written(read, first, spelt):
    assert read(f"{first}\n{spelt}\n5\n", header=False)["1001"] == 1


@pytest.mark.parametrize(
    "content", ["iPhone 15\nPixel 8\nGalaxy 24\n", "Item 0\nItem 1\nItem 2\n", 'a, b\nc;d\n"e\n']
)
def test_a_plain_list_needs_no_key(read, content):
    assert read(content) == {line: row for row, line in enumerate(content.splitlines())}


@pytest.mark.parametrize(
    "content",
    [
        "sku,idx\nb,1\n\n,\na,0\n",
        "Stock, as of May\n\nsku,idx\nb,1\na,0\n",
        "Stock;;\nnote;sku;idx\nx,y;b;1\n;a;0\n",
        "sep=;\r\nsku;idx\r\nb;1\r\na;0\r\n",
        '" SKU "\tIdx\nb\t1\na\t0\n',
        '"Best" SKU\nSKU\nsku,idx\nb,1\na,0\n',
        "Stock\nin May\nsku;idx\nb;1\na;0\n",
    ],
)
def test_named_columns_are_found_in_an_untidy_file(read, content):
    assert read(content, "csv", column="sku", id_column="idx") == {"b": 1, "a": 0}


@pytest.mark.parametrize(
    ("content", "suffix", "options", "message"),
    [
        ("a\nb\na\n", "txt", {}, "line 3 repeats 'a' from line 1"),
        ("7\n7.0\n", "txt", {}, "line 2 repeats '7' from line 1"),
        ('["a", "b,", "a"]', "json", {}, "entry 3 repeats 'a' from entry 1"),
        ('{"a": 0, "a": 1}', "json", {}, "entry 2 repeats 'a' from entry 1"),
        ("a\n\nb\n", "txt", {}, "line 2 is blank"),
        ("", "csv", {"column": "sku"}, "holds no entry"),
        ("genre_id\n", "csv", {}, "holds no entry"),
        ("genre,row\na,\nb,\nc,\n", "csv", {}, "line 2 has no whole number for its row"),
        ("genre_id\na\n\nb\n", "csv", {"rows": 9}, "line 3 is blank"),
        ("a\nb\nc\nd\n", "txt", {}, "line 4 would be row 3, .* 0 to 2"),
        ("a\nb\nc\n", "txt", {"first_id": 1}, "line 3 would be row 3"),
        ("guest\nu1\nu2\n", "txt", {}, "first line, 'guest', may be a header"),
        ("word\nthe\nof\n", "txt", {}, "first line, 'word', may be a header"),
        ("kind\na\nb\n", "csv", {"rows": 9}, "first line, 'kind', may be a header"),
        ("ID\nIN\nUS\n", "txt", {"rows": 4}, "first line, 'ID', may be a header"),
        ("genre\nadmin\nguest\n", "txt", {}, "first line, 'genre', may be a header"),
        ("# 2019\na\nb\n", "txt", {}, "first line, '# 2019', may be a header"),
        ("0\na\nb\n", "csv", {}, "first line, '0', may be a header"),
        ("sku,title\nA1,x\nB2,y\n", "csv", {"column": 0}, "first line, 'sku', may be a header"),
        ("id,Indonesian\nen,English\nfr,French\n", "csv", {"column": 0}, "'id', may be a header"),
        ("UNK_ID\n17\n18\n", "txt", {"rows": 4}, "first line, 'UNK_ID', may be a header"),
        ("0\n1001\n1005\n", "csv", {}, "first line, '0', may be a header"),
        ("C1\nsku11\nsku12\n", "txt", {}, "first line, 'C1', may be a header"),
        ("id\nen\nmisc\n", "txt", {"default_id": 2}, "first line, 'id', may be a header"),
        ("ann,NA\nbo,3\ncy,2\n", "csv", {"column": 0, "id_column": False}, "may be a header"),
        ("genre,code\na,2\nb,00\n<unk>,-1\n", "csv", {"column": "genre"}, "column 'code'"),
        ("index,genre,emb_id\n0,a,7\n1,b,2\n", "csv", {"rows": 9}, "'index' or 'emb_id'"),
        ("asin,genre_id\nB1,2\nB2,0\nB3,1\n", "csv", {}, "which `column`"),
        ("0 101\n1 205\n2 307\n", "txt", {}, "one value or several"),
        ("1.01e+02 1.00e+00\n2.05e+02 0.00e+00\n", "txt", {}, "one value or several"),
        ("a:2\nb:0\n<unk>\n", "txt", {}, "one value or several"),
        ('a\n"Good, Bad"\n', "txt", {}, "one value or several"),
        ("a\nb, c\n", "csv", {}, "one value or several"),
        ("a\nb\n".encode("utf-16-be"), "txt", {}, "save it as UTF-8"),
        ('{"0": 1, "1": 2, "2": 3}', "json", {}, "`id_column`"),
        ("N/A\n17\n1.23457e+06\n", "txt", {"header": False}, "line 3 may have been rounded"),
        ("Stock 2024\ngenre\na\n", "txt", {"rows": 9}, "may be a header"),
        ("Stock\nsku,row\na,0\nb,1\n", "csv", {"header": True}, "if a title comes first"),
        ("genre,n,title\na,1,x\nb,0,y\n", "csv", {}, "column 'n', .* `id_column`"),
        ("genre,land,price_index\na,x,2\nb,y,0\nc,x,1\n", "csv", {}, "'price_index', or follow"),
        (",genre\n2,a\n0,b\n1,c\n", "csv", {}, "`id_column`"),
        ("index,genre,idx\n2,a,1\n0,b,2\n1,c,0\n", "csv", {}, "'index' or 'idx'"),
        ("genre,id\na,7\nb,5\n", "csv", {"rows": 9}, "column 'id', .* `id_column`"),
        ("id,genre\n1,a\n2,b\n", "csv", {"first_id": 1}, "already start at 1"),
        ('{"0": 2, "1": 0, "2": 1}', "json", {}, "keys or its values .* `id_column`"),
        ("a,523\nb,17\n", "csv", {"header": False}, "which `column`"),
        ("5,1\n7,0\n8,2\n", "csv", {"rows": 9}, "which `column`"),
        ("New York 2\nOslo 0\nRome 1\n", "txt", {}, "one value or several: set `separator`"),
        ("Oslo,523\nRome,17\nBern,9\n", "txt", {}, "one value or several: set `separator`"),
        ("1,001\n2,002\n", "csv", {}, "one value or several: set `separator`"),
        ("a;0,5\nb;1,5\n", "csv", {}, "may divide its columns: set `separator`"),
        ("999\n1.000\n", "txt", {}, "line 2 may have been rounded or reformatted"),
        ("17\n1.23457E+11\n", "csv", {}, "line 2 .* rounded"),
        ("a\nb\n", "txt", {"reserved": (0,)}, "line 1 would take row 0, .* `first_id`"),
        ("genre,row\na,0\nb\n", "csv", {"header": True}, "line 3 has no whole number"),
        ("genre,row\na,0\nb,x\n", "csv", {"header": True}, "line 3 has no whole number"),
        ("genre\na\n", "csv", {"column": "gnere"}, "did you mean 'genre'"),
        ('["a",\nnull]', "json", {}, "only strings and numbers"),
        ('["a",', "json", {}, "line 1 column 6"),
        ("é\n".encode() + b"\xff\n", "txt", {}, "save it as UTF-8"),
        ("Zürich\nKöln\n".encode() + "Málaga\n".encode("cp1252"), "txt", {}, "save it as UTF-8"),
        ("\n\n", "txt", {}, "no entry"),
        ("", "csv", {}, "no entry"),
    ],
)
def test_an_ambiguous_file_is_refused_by_line(read, content, suffix, options, message):
    with pytest.raises(ModelError, match=message):
        read(content, suffix, **options)


def test_spare_rows_are_pointed_out(read, caplog):
    assert read("ANDROID\nIOS\n") == {"ANDROID": 0, "IOS": 1}
    assert "the first, 'ANDROID', is row 0" in caplog.text


def test_the_spec_settles_what_the_file_leaves_open(read):
    assert read("guest\nu1\nu2\n", header=False) == {"guest": 0, "u1": 1, "u2": 2}
    assert read("guest\nu1\nu2\n", header=True) == {"u1": 0, "u2": 1}
    assert read("a,523\nb,17\n", "csv", column=0, header=False) == {"a": 0, "b": 1}
    assert read("genre,id\na,7\nb,5\n", "csv", rows=9, id_column="id") == {"a": 7, "b": 5}
    assert read("a,,2,0\nb,,0,1\n", "csv", column=0, id_column=2) == {"a": 2, "b": 0}
    assert read("genre,n\na,1\nb,0\n", "csv", id_column=False) == {"a": 0, "b": 1}
    assert read("Oslo 1\nRome 0\n", separator=" ") == {"Oslo": 1, "Rome": 0}
    assert read("Oslo 2\nRome 0\n", separator=False) == {"Oslo 2": 0, "Rome 0": 1}
    assert read('{"0": 2, "1": 0, "2": 1}', "json", id_column=0) == {"2": 0, "0": 1, "1": 2}
    assert read('{"1": 0, "2": 1, "3": 2}', "json") == {"1": 0, "2": 1, "3": 2}
    assert read('{"0": 1001, "1": 7}', "json") == {"1001": 0, "7": 1}
    assert read(",a,2\n,b,0\n,c,1\n", "csv", column=1, id_column=2) == {"a": 2, "b": 0, "c": 1}
    assert read("sku,row,\na,2,\nb,0,note\n", "csv", column="sku") == {"a": 2, "b": 0}
    assert read("genre\nA|B\nC|D\n", "csv", column="genre") == {"A|B": 0, "C|D": 1}
    assert read("Oslo, NO\nRome, IT\nBern, CH\n", "tsv", column=0)["Rome, IT"] == 1
    assert read("<pad>\nb\n", reserved=(0,)) == {"<pad>": 0, "b": 1}
