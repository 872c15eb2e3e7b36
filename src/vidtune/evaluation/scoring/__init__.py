"""The measurements of `vidtune evaluate`, which `jobs/evaluate.py` runs for the base model and for each checkpoint.

`inputs` chooses the clips and the videos to sample. `losses` measures the denoiser on the clips. `similarity` compares
the samples with the clips and with the base model's, by the embeddings of `embedder`. The results, and the thresholds
by which they are judged, are in `runs/scores.py`.
"""
