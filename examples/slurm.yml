# For --use-plugin: each participant, or each fold of each model, becomes a Slurm job.
plugin: SLURM
plugin_args:
  sbatch_args: --cpus-per-task=2 --mem=6G --time=1:00:00
  max_jobs: 100
