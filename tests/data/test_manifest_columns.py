"""The many ways in which manifests spell ranges, crops, splits, repeats, captions and paths. No video is opened."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from vidtune.config.schema import DataConfig
from vidtune.data.sources import Decoder, open_source
from vidtune.data.sources.entry import DatasetEntry, Span
from vidtune.data.video import Crop
from vidtune.errors import UserError


@pytest.fixture
def read(tmp_path):
    """Lists a manifest, which is CSV text or a list of JSON objects, beside a.mp4, b.mp4 and any other `files`."""

    def listing(content, files=(), name=None, **keys):
        for file in ("a.mp4", "b.mp4", *files):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        manifest = tmp_path / (name or ("list.csv" if isinstance(content, str) else "list.jsonl"))
        manifest.parent.mkdir(exist_ok=True)
        manifest.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8")
        return open_source(DataConfig("manifest", str(manifest), cache=False, **keys), Decoder(None))

    return listing


@pytest.mark.parametrize("first", ["video\na.mp4", "videoID\na"])
@pytest.mark.parametrize(
    ("header", "cells", "spans"),
    [
        ("Start Time (s),End Time (s)", "20,50", [Span(20, 50)]),
        ("STARTTIME,ENDTIME", "1:10,1:01:10.5", [Span(70, 3670.5)]),
        ("clip_start,clip_end", '"00:00:02,500",0 days 00:00:04', [Span(2.5, 4)]),
        ("t_start,t_end", '"2,5",4s', [Span(2.5, 4)]),
        ("start_ms,end_ms", "2000,4500", [Span(2, 4.5)]),
        ("start_sec,duration", "2,3", [Span(2, 5)]),
        ("start_frame,num_frames", "48,24", [Span(48, 72, "frames")]),
        ("frame_start,frame_end", "48.0,96.0", [Span(48, 96, "frames")]),
        ("first_frame,last_frame", "48,95", [Span(48, 96, "frames")]),
        ("start_time,end_time", "2,", [Span(2, None)]),
        ("start_time,end_time", "2,-1", [Span(2, None)]),
        ("start_frame,end_frame,start_time,end_time", "48,96,2,4", [Span(2, 4)]),
        ("start_frame,end_frame,start_time,end_time", "48,96,,", [Span(48, 96, "frames")]),
        ("start,end", "10,15", [Span(10, 15)]),
        ("start,end", "10,55.5", [Span(10, 55.5)]),
        ("start,end", "48,96", [Span(48, 96, None)]),
        ("start,end,scores", "48,96,{}", [Span(48, 96)]),
        ("from,to", "0:02,0:04", [Span(2, 4)]),
        ("timestamp", "0:00-0:04", [Span(0, 4)]),
        ("timestamp", '"00:00:02,000 --> 00:00:04,000"', [Span(2, 4)]),
        ("timestamps", '"[(0.0, 2.0), (4.0, 6.5)]"', [Span(0, 2), Span(4, 6.5)]),
        ("segments", "\"[{'start': 1.5, 'end': 2}, {'start': 4, 'end': 6}]\"", [Span(1.5, 2), Span(4, 6)]),
        ("cut", '"[48,96]"', [Span(48, 96, "frames")]),
        ("start_frame_idx,end_frame_idx", "4,9", [Span(4, 9, "frames")]),
        ("start_time,last_modified", "2,2024-06-01", [Span(2, None)]),
        ("first_frame_score,last_frame_score,start_image,end_image", "1,2,,", [None]),
        ("timestamp", "2024-06-01 12:00:00", [None]),
        ("frames,seconds,time", '"1,200","4,5","0:00:02,500"', [None]),
        ("frame,seconds,duration", "48,2,2", [None]),
        ("start_frame,end_frame", "1.png,2.png", [None]),
        ("t0,t1", "3.5,5", [Span(3.5, 5)]),
        ("sframe,eframe", "30,50", [Span(30, 50, "frames")]),
        ("ss,to", "0:03,0:05", [Span(3, 5)]),
        ("start,end", "standing,sitting", [None]),
        ("end", "True", [None]),
        ("start_time", "2024-06-01 12:00:00", [None]),
        ("start_date,end_date", "2024-06-01,6/2/2024", [None]),
        ("start_pose,end_pose", "2 dogs sit,3 dogs run", [None]),
        ("frames", "\"['a/0.jpg', 'a/1.jpg']\"", [None]),
    ],
)
def test_ranges(read, first, header, cells, spans):
    column, name = first.split()
    entries = read(f"{column},caption,{header}\n{name},a kite,{cells}\n").entries
    assert [(entry.span, entry.captions, entry.problem) for entry in entries] == [
        (span, ("a kite",), None) for span in spans
    ]


@pytest.mark.parametrize(
    ("header", "cells", "unit", "span"),
    [
        ("start,end", "100,120", "frames", Span(100, 120, "frames")),
        ("start,end", "2000,4000", "milliseconds", Span(2, 4)),
        ("start_time,end_time", "2000,4000", "milliseconds", Span(2, 4)),
        ("start,end,fps", "60,120,30", "frames", Span(2, 4)),
        ("start,end,fps", "60,120,30", "seconds", Span(60, 120)),
        ("action_start,action_end", "2,4", "seconds", Span(2, 4)),
        ("start_idx,end_idx", "2,9", "frames", Span(2, 9, "frames")),
        ("start_time,end", "2,4", "seconds", Span(2, 4)),
        ("audio_start,audio_end", "2,4", "ignore", None),
    ],
)
def test_a_range_in_doubt_is_refused_until_its_unit_is_set(read, header, cells, unit, span):
    text = f"video,{header}\na.mp4,{cells}\n"
    with pytest.raises(UserError, match=r"data\.range_unit"):
        read(text)
    assert read(text, range_unit=unit).entries[0].span == span


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"start_time": "1,500", "end_time": 4}, "range in start_time and end_time cannot be read from '1,500'"),
        ({"start_time": "00:00:02:12", "end_time": "00:00:04:00"}, "cannot be read"),
        ({"start_frame": 2.5, "end_frame": 48}, "cannot be read"),
        ({"start_time": 1, "end_time": "#DIV/0!"}, "cannot be read"),
        ({"timestamp": [[0, 2], [4, 6]], "caption": "['one', 'tw"}, "list of captions"),
        ({"crop": {"x": 0, "y": 0, "width": "1.280", "height": 720}}, "not a rectangle in whole pixels"),
        ({"timestamp": [1, 2, 3]}, "cannot be read"),
        ({"timestamp": [[0, 2], [4, 6]], "caption": ["a", "b", "c"]}, "2 ranges and 3 captions"),
        ({"crop": {"x": 0.1, "y": 0.1, "width": 0.5, "height": 0.5}}, "not a rectangle in whole pixels"),
        ({"crop": {"x": 10, "y": 10}}, "not a rectangle in whole pixels"),
    ],
)
def test_a_row_that_cannot_be_read_never_trains_whole(read, row, problem):
    assert problem in read([{"video": "a.mp4"} | row]).entries[0].problem


def test_a_missing_start_is_not_taken_for_zero(read):
    entries = read("video,start_time,end_time\na.mp4,1,2\na.mp4,NaN,4\nb.mp4,,\n").entries
    assert [(entry.span, bool(entry.problem)) for entry in entries] == [
        (Span(1, 2), False),
        (None, True),
        (None, False),
    ]


def test_one_json_object_is_a_row_unless_it_wraps_the_rows(read):
    [entry] = read([{"video": "a.mp4", "segments": [{"start": 0.5, "end": 2}]}]).entries
    assert (entry.path.name, entry.span) == ("a.mp4", Span(0.5, 2))
    [entry] = read([{"video": "a.mp4", "clips": [{"path": "b.mp4"}]}]).entries
    assert entry.path.name == "b.mp4"


def test_a_list_of_ranges_pairs_with_its_captions_and_shares_the_rest_of_its_row(read):
    listing = read(
        [
            {"video": "a.mp4", "timestamp": [[0, 2], [4, 6]], "caption": ["", "two"], "repeats": 3},
            {"video": "b.mp4", "timestamp": [[0, 1], [1, 2]], "caption": ["three", "four"], "split": "val"},
            {"video": "b.mp4", "timestamp": [5, 7], "caption": ["five", "or six"]},
        ]
    )
    assert [entry.captions for entry in listing.entries] == [(), ("two",), ("three",), ("four",), ("five", "or six")]
    assert list(listing.repeats) == [entry.repeats for entry in listing.entries] == [3, 3, 1, 1, 1]
    assert list(listing.held_out) == [2, 3]


@pytest.mark.parametrize(
    "row",
    [
        {"crop": {"x": 10, "y": 20, "width": 100, "height": 50}},
        {"crop": "{'left': 10, 'top': 20, 'right': 110, 'bottom': 70}"},
        {"crop": "crop=100:50:10:20"},
        {"crop": [10, 110, 20, 70], "cap": ["a kite"]},
        {"crop_x": 10, "crop_y": 20, "crop_w": 100, "crop_h": 50},
        {"bbox": "10-20-110-70"},
    ],
)
def test_crops(read, row):
    entries = read([{"video": "a.mp4"} | row, {"video": "b.mp4"}]).entries
    assert [(entry.crop, entry.problem) for entry in entries] == [(Crop(10, 20, 100, 50), None), (None, None)]


def test_a_manifest_from_prepare_needs_no_notice(read):
    row = {"video": "a.mp4", "start": 30.0, "end": 60.0, "caption": "", "group": "g1", "scores": {"blur": 1.5}}
    listing = read([row | {"flags": ["it is much enlarged from a smaller picture"], "captioner": "org/model"}])
    assert (listing.entries[0].span, listing.entries[0].group) == (Span(30, 60), "g1")
    assert not listing.notices and not listing.unused_columns


@pytest.mark.parametrize("first", ["video", "video_id"])
def test_splits_and_repeats(read, first):
    rows = ["Train,2", "VALIDATION,", "test,1", "dev,1", ",0.5", "test_2,1", "train,0"]
    name = "a.mp4" if first == "video" else "a"
    listing = read(f"{first},Partition,num_repeats\n" + "".join(f"{name},{row}\n" for row in rows))
    assert [entry.split for entry in listing.entries] == ["train", "held_out", "held_out", None]
    assert (list(listing.repeats), list(listing.held_out)) == ([2, 1, 1, 0.5], [1, 2])
    assert ["test split" in entry.problem for entry in listing.absent] == [True, True, False]
    assert any("2 of its rows are left out" in notice for notice in listing.notices)


@pytest.mark.slow
def test_a_table_of_ids_keeps_its_rows_together_across_the_blocks_that_it_is_read_in(read):
    ids = {10: "a", 1500: "b", 2990: "a"}
    rows = (f"{ids.get(n, n)},{n} {'kite ' * 200},{'val' if n == 1500 else 'train'},{n},{n}.5\n" for n in range(3000))
    listing = read("video_id,caption,split,start,end\n" + "".join(rows))
    found = [(entry.path.stem, entry.span.start, entry.captions[0].split()[0]) for entry in listing.entries]
    assert found == [(name, row, str(row)) for row, name in ids.items()]
    assert (list(listing.held_out), len(listing.absent)) == ([1], 2997)


def test_a_validation_set_is_used_whatever_its_split_is_called(read, tmp_path):
    assert len(read("video,split\na.mp4,test\n", holdout_path=str(tmp_path / "list.csv")).entries) == 1


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ('["one, two", "\\ud83e\\ude81"]', ("one, two", "🪁")),
        ("""['it\\'s', "it's", 'a\\nb', '风筝']""", ("it's", "it's", "a\nb", "风筝")),
        ("['one' 'two'\n 'three']", ("one", "two", "three")),
        ("[]", ()),
        ("['one', None, nan]", ("one",)),
        ("[wide shot] a kite [slow]", ("[wide shot] a kite [slow]",)),
        ("['a', print('run')]", ("['a', print('run')]",)),
        ('"a sign says "GO" twice"', ('a sign says "GO" twice',)),
        ("None", ("None",)),
    ],
)
def test_captions(read, cell, captions):
    escaped = cell.replace('"', '""')
    assert read(f'video,caption\na.mp4,"{escaped}"\n').entries[0].captions == captions


def test_blanks_after_a_closing_quote_go_and_those_inside_the_cell_stay(read):
    entries = read('video,caption\n"a.mp4" ,"say ""go"" , then" \t\nb.mp4,"two ""x"" \nlines"\n').entries
    assert [entry.captions for entry in entries] == [('say "go" , then',), ('two "x" \nlines',)]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (
            "video,text,answer\na.mp4,Describe it.,a kite rises up\nb.mp4,Describe it.,a dog runs off\n",
            {},
            "text or answer",
        ),
        ("video,short_caption,long_caption\na.mp4,a,b\n", {}, "short_caption or long_caption.*data.caption_column"),
        ("video,clip_path\na.mp4,b.mp4\n", {}, "video or clip_path.*data.path_column"),
        ("image,movie\na.png,a.mp4\n", {}, "image or movie.*data.path_column"),
        ("left,right\na.mp4,b.mp4\n", {}, "left or right.*data.path_column"),
        ("video_id,clip_id,caption\na,b,c\n", {}, "clip_id or video_id.*\n.*data.path_column"),
        ("a.mp4,a kite\nb.mp4,a dog\n", {}, "add a header row"),
        ("video,split\na.mp4,train\nb.mp4,2\n", {}, "split '2'"),
        ("video,split\na.mp4,test\n", {}, "nothing would train"),
        ("video,repeats\na.mp4,-1\n", {}, "'-1' repeats"),
        ("video,repeats\na.mp4,1e9\n", {}, "from 0 to 10,000"),
        ("video,split,Split\na.mp4,train,test\n", {}, "two columns named split"),
        ('video,crop\na.mp4,"[10, 20, 110, 70]"\n', {}, "in which order"),
        ("video\na.mp4\n", {"range_unit": "frames"}, "has no effect"),
    ],
)
def test_a_guess_that_could_be_wrong_is_refused(read, text, keys, message):
    with pytest.raises(UserError, match=message):
        read(text, **keys)


def test_unused_columns_are_named(read):
    text = "video,image,caption,ref_file_path,bbox,subset,start_time,end_time\na.mp4,a.png,a,b.mp4,[1 2 3 4],cats,0,2\n"
    assert list(read(text).unused_columns) == ["image", "ref_file_path", "bbox", "subset"]
    assert list(read("videoID,url,caption,score\na,x,a kite,1\n").unused_columns) == ["url", "score"]


def test_names_without_an_extension(read, tmp_path):
    files = ("old/a.mp4", "cuts/17.MOV", "c.mp4", "c.webm")
    entries = read([{"video": name} for name in ("a", 17, "c", "d")], files).entries
    assert [entry.path for entry in entries[:2]] == [tmp_path / "a.mp4", tmp_path / "cuts" / "17.MOV"]
    assert "could be" in entries[2].problem and "does not exist" in entries[3].problem
    assert "several videos" in read("video_id,caption\na,a kite\n").entries[0].problem


def test_paths_from_the_projects_folder_are_found_from_any_working_folder(read, tmp_path, monkeypatch):
    rows = [{"video": "videos/c.mp4"}, {"video": "a.mp4"}]
    found = [entry.problem is None for entry in read(rows, ["videos/c.mp4"], "lists/a.jsonl").entries]
    assert found == [True, False]
    monkeypatch.chdir(tmp_path)
    assert read(rows, name="lists/a.jsonl").entries[1].path == tmp_path / "a.mp4"
    assert read(rows, name="lists/a.jsonl", root=str(tmp_path / "lists")).entries[1].problem


def test_parquet_has_the_same_conventions(tmp_path):
    columns = {"video": ["a.mp4"], "timestamp": [[[0.0, 2.0], [4.0, 6.0]]], "caption": [["one", "two"]]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    entries = open_source(DataConfig("manifest", str(tmp_path / "a.parquet")), Decoder(None)).entries
    assert [(entry.span, entry.captions) for entry in entries] == [(Span(0, 2), ("one",)), (Span(4, 6), ("two",))]


def test_without_the_conventions_a_manifest_lists_what_it_always_has(read, tmp_path):
    text = "video,prompt,long_caption,start,end,split,repeats\n" + "".join(
        f"{name},\"['x', 'y']\",z,0,2,test,3\n" for name in ("a.mp4", "b")
    )
    first, second = read(text, conventions=False).entries
    assert first == DatasetEntry(tmp_path / "a.mp4", ("['x', 'y']",), first.metadata)
    assert "does not exist" in second.problem
    assert read("video,image\na.mp4,a.png\n", conventions=False).entries[0].captions == ()
    [entry] = read('video_id,clip_path,caption,timestamp\na,b.mp4,x,"[[0,2],[4,6]]"\n', conventions=False).entries
    assert entry == DatasetEntry(tmp_path / "a.mp4", ("x",))


@pytest.mark.parametrize("name", ["mode", "Train/Test"])
def test_a_column_of_splits_is_known_by_its_cells_whatever_its_name(read, name):
    listing = read(f"video,caption,{name}\na.mp4,a kite,Train\nb.mp4,a gull,Test\n")
    assert [entry.path.name for entry in listing.entries] == ["a.mp4"]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("set", "train station", "beach"),
        ("phase", "test flight", "launch"),
        ("vehicle", "train", "car"),
        ("repeat", "True", "False"),
        ("repeat", "0", "1"),
        ("has_caption", "True", "True"),
    ],
)
def test_a_column_that_only_resembles_a_convention_is_named_and_not_used(read, name, first, second):
    listing = read(f"video,text,{name}\na.mp4,a kite,{first}\nb.mp4,a gull,{second}\n")
    found = [(entry.captions, entry.repeats, entry.split) for entry in listing.entries]
    assert found == [(("a kite",), 1, None), (("a gull",), 1, None)]
    assert list(listing.unused_columns) == [name]


def test_rows_with_no_repeats_are_counted_in_a_notice(read):
    assert "1 of its rows have 0 repeats" in read("video,caption,repeats\na.mp4,a kite,0\nb.mp4,a gull,1\n").notices[0]
