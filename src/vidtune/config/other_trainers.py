"""The names that other trainers give to vidtune's settings, from which error messages take their suggestions.

They come from diffusers' example scripts, transformers, finetrainers, kohya's scripts and musubi-tuner, diffusion-pipe,
and the trainers in docs/migrating.md. None is accepted as a key, because their values often mean something else.
"""

from typing import NamedTuple


class Equivalent(NamedTuple):
    """A key or a group of vidtune's, and the names that it has elsewhere."""

    # None if vidtune has no such setting.
    key: str | None
    # Separated by spaces. A dot in another trainer's name is written as an underscore.
    names: str
    # What to know when translating the value. Without a note, the message quotes the key's help and its example.
    note: str = ""


EQUIVALENTS = (
    # The model
    Equivalent(
        "model", "model_name model_type model_family model_version config_path task", "For example: model=wan1_3b"
    ),
    Equivalent(
        "model.path",
        "pretrained_model_name_or_path model_name_or_path pretrained_model model_id model_paths base_model ckpt_path "
        "model_id_with_origin_paths diffusers_path",
    ),
    Equivalent(
        "model.components",
        "dit dit_path transformer_path transformer_id pretrain_unet vae_path vae_id t5 llm_path clip_path "
        "text_encoder_path text_encoder_id",
        "Name the component, as in model.components.transformer=FILE, or vae, text_encoder, image_encoder or unet.",
    ),
    Equivalent("model.components", "vae", "Give its weights as model.components.vae=FILE. To tile it, set memory.vae."),
    Equivalent("model.loras", "preset_lora_path base_weights merge_adapters"),
    Equivalent(
        "model.options",
        "min_timestep max_timestep min_timestep_boundary max_timestep_boundary timestep_boundary expert min_t max_t "
        "dit_high_noise",
        "For Wan 2.2, set model.options.expert=high_noise, low_noise or both.",
    ),
    Equivalent("model.options", "motion_bucket_id", "For SVD, set model.options.motion_bucket_id=127."),
    # What trains
    Equivalent(
        "select",
        "training_type lora use_lora adapter_type network_module trainable_models lora_base_model full_finetune",
        "Use select=lora for a LoRA, or select=full for full fine-tuning.",
    ),
    Equivalent("select.rank", "lora_rank lora_r r lora_dim network_dim adapter_rank"),
    Equivalent("select.alpha", "lora_alpha network_alpha"),
    Equivalent("select.dropout", "lora_dropout network_dropout"),
    Equivalent("select.dora", "use_dora"),
    Equivalent("select.rslora", "use_rslora"),
    Equivalent("select.patterns", "target_modules lora_target_modules lora_layers trainable_modules include_patterns"),
    Equivalent(
        "optim.groups",
        "trainable_modules_low_learning_rate",
        "Add the modules to select.patterns, and halve their rate with optim.groups.low={pattern:attn1,lr_scale:0.5}.",
    ),
    Equivalent("select.exclude", "exclude_modules exclude_patterns"),
    Equivalent("select.modules", "modules_to_save"),
    Equivalent("select.init", "lora_checkpoint lora_path network_weights init_from_existing"),
    # Precision and devices
    Equivalent(
        "precision",
        "mixed_precision dtype torch_dtype weight_dtype transformer_dtype bf16 fp16",
        "For example: precision=bf16",
    ),
    Equivalent("precision", "full_bf16 pure_bf16", "Use precision=bf16_pure."),
    Equivalent(
        "precision",
        "fp8 fp8_base fp8_scaled fp8_models layerwise_upcasting_modules quantize quantization load_in_4bit "
        "load_in_8bit",
        "Use precision=fp8 or precision=nf4 to quantize the frozen weights.",
    ),
    Equivalent(
        "strategy",
        "deepspeed use_deepspeed zero_stage fsdp use_fsdp parallel_backend distributed_type",
        "Use strategy=ddp, zero1, zero2, zero3 or fsdp.",
    ),
    Equivalent(
        "strategy",
        "enable_optimizer_cpu_offload offload_optimizer offload_param",
        "Use strategy=zero2_offload, zero3_offload or fsdp_offload.",
    ),
    Equivalent("strategy.processes", "num_processes nproc_per_node num_gpus world_size devices"),
    Equivalent("strategy.context_parallel", "cp_degree cp_size sp_size sequence_parallel ulysses_degree"),
    Equivalent("strategy.shards", "dp_shards"),
    # Data
    Equivalent(
        "data.path",
        "dataset dataset_name dataset_path dataset_config dataset_metadata_path data_dir train_data_dir "
        "train_data_meta instance_data_root instance_data_dir base_folder video_directory",
        "Choose its layout too, as in data=folder data.path=clips.",
    ),
    Equivalent("data.root", "dataset_base_path"),
    Equivalent("data.path_column", "video_column data_file_keys"),
    Equivalent("data.caption_column", "text_column prompt_column"),
    Equivalent("data.caption_suffix", "caption_extension"),
    Equivalent("data.trigger", "id_token trigger_word instance_prompt caption_prefix"),
    Equivalent("data.mix", "num_repeats video_repeat", "Its weights set each dataset's share."),
    Equivalent(
        "data.size",
        "size resolution resolutions train_resolution height width max_pixels video_sample_size image_sample_size",
    ),
    Equivalent("data.frames", "frames num_frames max_num_frames target_frames video_sample_n_frames video_length"),
    Equivalent("data.fps", "fps frame_rate target_fps video_sample_stride frame_stride"),
    Equivalent("data.buckets", "enable_bucket enable_ar_bucket ar_buckets frame_buckets video_resolution_buckets"),
    Equivalent("data.variants", "frame_extraction video_clip_mode"),
    Equivalent("data.holdout", "validation_split test_size"),
    Equivalent("data.holdout_path", "eval_dataset eval_datasets validation_dataset val_data_path"),
    Equivalent("data.cache", "cache_latents cache_text_encoder_outputs enable_precomputation offload_models"),
    Equivalent("data.cache_dir", "cache_directory precomputation_dir"),
    Equivalent("data.shuffle_buffer", "dataset_shuffle_buffer_size"),
    # The objective
    Equivalent("objective.distribution", "timestep_sampling timestep_sample_method"),
    Equivalent("objective.mean", "logit_mean flow_logit_mean"),
    Equivalent("objective.std", "logit_std flow_logit_std sigmoid_scale"),
    Equivalent("objective.shift", "shift flow_shift discrete_flow_shift timestep_shift"),
    Equivalent(
        "objective.weighting",
        "weighting_scheme flow_weighting_scheme",
        "It weights the loss. For logit-normal timesteps, set objective.distribution=logit_normal.",
    ),
    Equivalent("objective.weighting", "snr_gamma min_snr_gamma", "objective.weighting=min_snr uses γ = 5."),
    # The loss
    Equivalent(
        "data.mix",
        "with_prior_preservation prior_preservation class_data_dir class_prompt reg_data_dir is_reg "
        "is_regularisation_data is_regularization_data diff_output_preservation",
        "For prior preservation, set 'data.mix=[{path:my-dog},{path:dogs,prior:true}]'.",
    ),
    Equivalent("loss.prior_weight", "prior_loss_weight diff_output_preservation_multiplier"),
    Equivalent("loss.mask_floor", "mask_min_value unmasked_weight"),
    # Training
    Equivalent("train.steps", "max_train_steps max_steps train_steps total_steps iterations"),
    Equivalent("train.epochs", "num_epochs max_epochs train_epochs num_train_epochs max_train_epochs"),
    Equivalent("train.epochs", "dataset_repeat", "Multiply train.epochs by the number of repeats."),
    Equivalent("train.batch_size", "bs global_batch_size total_batch_size effective_batch_size"),
    Equivalent(
        "train.batch_size",
        "gradient_accumulation_steps gradient_accumulation accumulate_grad_batches",
        "Gradient accumulation has no key. Set train.batch_size to train.micro_batch × accumulation steps × GPUs.",
    ),
    Equivalent(
        "train.batch_size",
        "batch_size train_batch_size",
        "That is the global batch size, over all devices and accumulation steps. train.micro_batch is per device.",
    ),
    Equivalent(
        "train.micro_batch",
        "per_device_train_batch_size per_gpu_batch_size local_batch_size micro_batch_size micro_batch_size_per_gpu",
    ),
    Equivalent("train.seed", "seed random_seed"),
    Equivalent(
        "train.condition_dropout",
        "conditioning_dropout_prob caption_dropout caption_dropout_p caption_dropout_rate proportion_empty_prompts",
    ),
    Equivalent("train.condition_noise", "noise_aug_strength image_noise_sigma"),
    # The optimizer
    Equivalent("optim.lr", "learning_rate unet_lr base_lr"),
    Equivalent("optim.lr", "scale_lr", "Multiply optim.lr by train.batch_size yourself."),
    Equivalent("optim.schedule", "scheduler lr_scheduler lr_scheduler_type lr_schedule"),
    Equivalent("optim.warmup_steps", "lr_warmup_steps num_warmup_steps warmup warmup_ratio"),
    Equivalent("optim.weight_decay", "adam_weight_decay wd"),
    Equivalent("optim.betas", "momentum beta1 beta2 adam_beta1 adam_beta2"),
    Equivalent("optim.eps", "epsilon adam_epsilon"),
    Equivalent("optim.max_grad_norm", "gradient_clipping gradient_clip_val grad_clip clip_grad_norm"),
    Equivalent("optim.name", "optimizer optimizer_type optimizer_name"),
    Equivalent("optim.name", "use_came", "Set optim.name=came."),
    Equivalent(
        "optim.options",
        "optimizer_args optimizer_params optimizer_config beta3 prodigy_beta3 prodigy_decouple d_coef "
        "prodigy_use_bias_correction prodigy_safeguard_warmup",
    ),
    Equivalent("optim.schedule_options", "lr_scheduler_args lr_scheduler_kwargs lr_num_cycles lr_power"),
    Equivalent("optim.groups", "loraplus_lr_ratio loraplus_ratio", "For LoRA+, set optim.groups.lora_B.lr_scale=4."),
    Equivalent("memory.optimizer", "use_8bit_adam", "memory.optimizer=8bit keeps AdamW's state in 8 bits."),
    Equivalent("ema.decay", "use_ema ema_rate"),
    # Memory and speed
    Equivalent(
        "memory.checkpointing",
        "gradient_checkpointing use_gradient_checkpointing activation_checkpointing",
        "Gradient checkpointing is on by default. memory.checkpointing=all recomputes whole blocks, and none turns "
        "it off.",
    ),
    Equivalent(
        "memory.offload_activations",
        "use_gradient_checkpointing_offload gradient_checkpointing_cpu_offload cpu_offload_checkpointing "
        "activation_offloading",
    ),
    Equivalent(
        "memory.stream_frozen",
        "blocks_to_swap block_swap enable_model_cpu_offload cpu_offload",
        "memory.stream_frozen=true turns on block swap for all blocks. For full fine-tuning, use "
        "strategy=fsdp_offload.",
    ),
    Equivalent("memory.offload_idle_expert", "offload_inactive_dit"),
    Equivalent("train.switch_expert_every", "switch_boundary_every"),
    Equivalent("memory.step_in_backward", "fused_backward_pass optimizer_in_bwd"),
    Equivalent("memory.vae", "enable_tiling vae_tiling enable_slicing vae_cache_cpu"),
    Equivalent("memory.text_encoder", "offload_text_encoder t5_cpu fp8_t5"),
    Equivalent("strategy", "low_vram", "strategy=auto picks the fastest settings that fit."),
    Equivalent(
        "speed.attention",
        "xformers enable_xformers_memory_efficient_attention sdpa flash_attn attn_implementation attn_mode "
        "attention_backend attn_provider_training",
    ),
    Equivalent("speed.compile", "torch_compile compile_modules dynamo_backend"),
    Equivalent("hardware.gpu_gib", "vram gpu_memory max_memory"),
    # Checkpoints and the run folder
    Equivalent("run.dir", "output_dir output_path output_name save_dir default_root_dir exp_dir"),
    Equivalent(
        "run.dir", "resume resume_from_checkpoint", "To resume a run, repeat its command with the same run.dir."
    ),
    Equivalent(
        "checkpoint.every_steps",
        "checkpointing_steps save_steps save_interval save_every_n_steps save_every_n_epochs checkpoint_every_n_epochs",
    ),
    Equivalent("checkpoint.every_minutes", "checkpoint_every_n_minutes"),
    Equivalent(
        "checkpoint.keep_last",
        "checkpoints_total_limit checkpointing_limit save_total_limit save_last_n_steps save_last_n_epochs",
    ),
    Equivalent("checkpoint.keep_best", "load_best_model_at_end"),
    # Validation and logging
    Equivalent("validation.enabled", "do_validation do_eval"),
    Equivalent("validation.every_steps", "eval_steps eval_every_n_steps eval_every_n_epochs val_check_interval"),
    Equivalent(
        "validation.sample_every_steps",
        "validation_steps validation_epochs sample_every_n_steps sample_every_n_epochs",
        "That is the interval of the sample videos. validation.every_steps is that of the held-out loss.",
    ),
    Equivalent("validation.samples", "num_validation_videos num_validation_images"),
    Equivalent("validation.prompts", "validation_prompt prompt"),
    Equivalent("validation.prompts_file", "sample_prompts validation_dataset_file validation_dir"),
    Equivalent("validation.inference_steps", "num_inference_steps sample_steps"),
    Equivalent("validation.size", "validation_resolution"),
    Equivalent("validation.guidance", "guidance_scale cfg_scale validation_cfg"),
    Equivalent(
        "logger",
        "report_to log_with logging_dir wandb enable_wandb tensorboard",
        "Use logger=wandb or logger=tensorboard.",
    ),
    Equivalent("logger.project", "tracker_name tracker_project_name log_tracker_name wandb_project wandb_tracker_name"),
    Equivalent("logger.run_name", "wandb_run_name"),
    # No equivalent
    Equivalent(
        None,
        "num_workers dataloader_num_workers max_data_loader_n_workers persistent_data_loader_workers pin_memory",
        "The data loader has no such settings, because clips are encoded once and cached.",
    ),
    Equivalent(
        None,
        "push_to_hub hub_model_id hub_token",
        "vidtune uploads nothing. Upload the run's export/ folder, which has a model card.",
    ),
    Equivalent(
        None,
        "train_text_encoder text_encoder_lr",
        "vidtune trains only the denoiser, and never the text encoder or the VAE.",
    ),
    Equivalent(None, "logging_steps log_every_n_steps steps_per_print", "Every step is logged to metrics.jsonl."),
    Equivalent(None, "local_rank", "vidtune starts its own processes, or reads their ranks from torchrun."),
    Equivalent(None, "wandb_api_key", "The API key comes from `wandb login` or WANDB_API_KEY."),
    Equivalent(
        None, "find_unused_parameters", "It is not needed: parameters that cannot affect the output stay frozen."
    ),
    Equivalent(None, "random_flip random_crop center_crop", "Clips are cropped about their centre, and never flipped."),
    Equivalent(
        None,
        "noise_offset allow_tf32 pipeline_stages image_column gen_fps",
        "vidtune has no equivalent of this setting.",
    ),
)
