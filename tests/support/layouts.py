"""Small datasets as other trainers and downloaders leave them. Each returns the overrides that read it."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from vidtune.distributed.context import DistContext
from vidtune.models.factory import open_adapter
from vidtune.training.dataset import TrainingDataset

CAPTIONS = ["A kite rises, then dips", 'A "café" at night']
LAYOUTS = {}


def dataset(jobs, *overrides, miniature="wan_t2v", dist=None):
    config = jobs.config(miniature, *overrides)
    return TrainingDataset.open(config, open_adapter(config.model), dist or DistContext.initialize())


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def shards_of(clips, folder):
    for shard in range(2):
        members = {}
        for number in range(5):
            members[f"{shard}{number}.mp4"] = (clips / f"{number}.mp4").read_bytes()
            members[f"{shard}{number}.txt"] = f"clip number {number}"
        write_tar(folder / f"{shard}.tar", members)
    return "data=webdataset", f"data.path={folder}", "data.shuffle_buffer=6"


def write_still(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 40, 3), np.uint8)).save(path)


def _copy(clips, root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(clips / f"{number}.mp4", root / name)


def _write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _quoted(number):
    return '"' + CAPTIONS[number].replace('"', '""') + '"'


def layout(make):
    LAYOUTS[make.__name__] = make
    return make


@layout
def webvid_pages(clips, root):
    _copy(clips, root, "videos/000001_000050/0017.mp4", "videos/000051_000100/0017.mp4")
    _write(
        root / "results_2M_train.csv",
        "videoid,name,page_idx,page_dir,duration,contentUrl",
        f"0017,{_quoted(0)},12,000001_000050,PT00H00M14S,https://example.com/1.mp4",
        *(f"{number},Never downloaded,12,,PT00H00M14S,https://example.com/2.mp4" for number in range(20)),
        f"0017,{_quoted(1)},12,000051_000100,PT00H00M14S,https://example.com/3.mp4",
    )
    shutil.copyfile(root / "results_2M_train.csv", root / "results_10M_train.csv")
    _write(root / "results_2M_val.csv", "videoid,name", "0017,Held out")
    return "data=webvid", f"data.path={root}"


@layout
def webvid_flat(clips, root):
    _copy(clips, root, "1.mp4", "2.MP4")
    rows = (f"{number + 1},https://example.com/1.mp4,PT00H00M14S,,{_quoted(number)}" for number in range(2))
    _write(root / "results_10M_train.csv", "videoid,contentUrl,duration,page_dir,name", *rows)
    return "data=webvid", f"data.path={root}"


def _video2dataset(clips):
    members = {"00000009.txt": "Lost", "00000009.json": json.dumps({"status": "failed_to_download"})}
    for number, caption in enumerate(CAPTIONS):
        members[f"0000000{number}.mp4"] = (clips / f"{number}.mp4").read_bytes()
        members[f"0000000{number}.txt"] = caption
        members[f"0000000{number}.json"] = json.dumps({"caption": caption, "status": "success"})
    return members


@layout
def video2dataset_shards(clips, root):
    write_tar(root / "00000.tar", _video2dataset(clips))
    _write(root / "00000_stats.json", '{"count": 3}')
    return "data=webvid", f"data.path={root}"


@layout
def video2dataset_files(clips, root):
    with tarfile.open(write_tar(root.parent / "packed.tar", _video2dataset(clips))) as archive:
        archive.extractall(root / "00000", filter="data")
    return "data=webvid", f"data.path={root}"


@layout
def same_name_text(clips, root):
    _copy(clips, root, "kite.v1.MP4")
    write_still(root / "stills" / "café.png")
    _write(root / "kite.v1.TXT", CAPTIONS[0])
    (root / "stills" / "café.caption").write_bytes(CAPTIONS[1].encode("utf-16"))
    return "data=folder", f"data.path={root}"


@layout
def diffusion_pipe(clips, root):
    _copy(clips, root, "a.mp4", "b.mp4")
    _write(root / "captions.json", json.dumps({"a.mp4": CAPTIONS[:1], "b.mp4": CAPTIONS[1:]}))
    return "data=folder", f"data.path={root}"


@layout
def cogvideox(clips, root):
    _copy(clips, root, "videos/a.mp4", "videos/b.mp4")
    _write(root / "videos.txt", "videos/a.mp4", "", "videos\\b.mp4")
    _write(root / "prompts.txt", *CAPTIONS)
    return "data=manifest", f"data.path={root}"


@layout
def diffsynth(clips, root):
    _copy(clips, root, "media/a.mp4", "media/b.mp4")
    _write(root / "lists/metadata.csv", "video,prompt,control_video", f"a.mp4,{_quoted(0)},x", f"b.mp4,{_quoted(1)},y")
    return "data=manifest", f"data.path={root / 'lists/metadata.csv'}", f"data.root={root / 'media'}"


@layout
def easyanimate(clips, root):
    _copy(clips, root, "train/a.mp4")
    write_still(root / "train/b.jpg")
    video = {"file_path": "train/a.mp4", "text": CAPTIONS[0], "type": "video"}
    _write(root / "list.json", json.dumps([video, {"file_path": str(root / "train/b.jpg"), "text": CAPTIONS[1]}]))
    return "data=manifest", f"data.path={root / 'list.json'}"


@layout
def videofolder(clips, root):
    _copy(clips, root, "train/a.mp4", "train/b.mp4")
    table = pyarrow.table({"clip_file_name": ["a.mp4", "b.mp4"], "what_happens": CAPTIONS})
    pyarrow.parquet.write_table(table, root / "train/metadata.parquet")
    return "data=folder", f"data.path={root}"


@layout
def musubi(clips, root):
    for number in range(18):
        write_still(root / "kite" / f"{number}.png", number)
    write_still(root / "b.png")
    rows = {"video_path": str(root / "kite"), "caption": CAPTIONS[0]}, {"image_path": "b.png", "caption": CAPTIONS[1]}
    _write(root / "list.jsonl", *map(json.dumps, rows))
    return "data=manifest", f"data.path={root / 'list.jsonl'}", "data.source_fps=16"


@layout
def openvid(clips, root):
    _copy(clips, root, "OpenVid_part0/a_0to120.mp4", "OpenVid_part1/b_0to120.mp4")
    rows = (f"{name}_0to120.mp4,{_quoted(number)},5.4,static,120,30.0,4.0" for number, name in enumerate("ab"))
    _write(root / "OpenVid-1M.csv", "video,caption,aesthetic score,camera motion,frame,fps,seconds", *rows)
    return "data=manifest", f"data.path={root}"


@layout
def own_columns(clips, root):
    _copy(clips, root, "a.mp4", "b.mp4")
    _write(root / "list.csv", "take,caption,long", f"a.mp4,x,{_quoted(0)}", f"b.mp4,y,{_quoted(1)}")
    return "data=manifest", f"data.path={root / 'list.csv'}", "data.path_column=take", "data.caption_column=long"
