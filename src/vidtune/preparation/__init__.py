"""`vidtune prepare`: turns a folder of raw footage into a manifest of clips, and changes none of its files.

`pipeline` is the place to start reading. It takes these steps:

1. `footage` lists the files with the captions that they already have.
2. `analysis` shares the new files among threads. `scan` decodes each once, and `pictures` measures some of its frames.
   `clips` splits it at its cuts, and gives each clip its crop, scores and flags. `state` keeps the result.
3. `merging` adds the new clips to the `manifest`, and keeps what the user has edited there. `duplicates` groups them.
4. `captions` captions the rows that have none, with a `local_captioner` or an `endpoint_captioner`.
5. `review` writes the review page.

Only `local_captioner` imports torch.
"""
