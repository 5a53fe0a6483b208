#!/usr/bin/env bash
# Train the three pretrained files: recipes/shipped.sh IMAGE_DIRECTORY OUTPUT_DIRECTORY [INIT]
# IMAGE_DIRECTORY contains the model card's images. The default method is initialized from the weights file INIT, by
# default the pretrained one. The minutes are for one core. Rerun the script to resume after an interruption.
set -euo pipefail
image_directory=$1 output_directory=$2 previous_weights=${3:-shipped}

train_file() {
    local file=$output_directory/$1.safetensors
    if [[ ! -e $file || -e $file.checkpoint ]]; then
        fdd train "${@:2}" -o "$file"
    fi
}

# Train part $1 of the default method for $2 minutes, initialized from the previous part's result.
train_part() {
    train_file "$1" filters "$image_directory" --preset fast --part "$1" --minutes "$2" --learning-rate 7e-4 \
        --init "$previous_weights" "${@:3}"
    previous_weights=$output_directory/$1.safetensors
}

train_file prior prior "$image_directory" --minutes 180 --batch 8 --crop 96 --learning-rate 1.5e-3
train_file filters filters "$image_directory" --minutes 90 --learning-rate 1e-3

# In the order of a plan, because each expert trains on the output of the earlier ones.
train_part noise 85 --feature-weight 6 --crop 112
train_part grain 6 --batch 12
train_part digital 44 --feature-weight 6 --crop 112
train_part deconvolution 8
train_part blur 59 --feature-weight 8 --crop 112
train_part distortion 223 --feature-weight 8 --crop 112
train_part weather-tone 6 --batch 16 --crop 80
train_part weather 208 --feature-weight 6 --crop 112
train_part light-tone 18 --batch 16 --crop 80
train_part light 77 --feature-weight 3 --crop 112
train_part gate 139
train_part planner 33 --batch 3

cp "$previous_weights" "$output_directory/fast.safetensors"
