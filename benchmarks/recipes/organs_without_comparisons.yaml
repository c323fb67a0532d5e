extends: organs
data: comparative --data_path {raw}/vqa_rad/organs.csv --val_splits 3 --test_splits 4 --num_comparative_samples 0
