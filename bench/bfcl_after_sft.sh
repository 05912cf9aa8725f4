#!/usr/bin/env bash
# BFCL simple and multiple, before and after SFT on LLaMA-Factory's glaive sample. A second start goes on.
#
#   bench/bfcl_after_sft.sh GLAIVE_FILE BFCL_FOLDER OUTPUT_FOLDER
#
# MODEL names another model, LIMIT takes a seeded subset of each category, and EPOCHS sets the length of SFT.
set -euo pipefail
glaive=$1 bfcl=$2 out=$3

tooltune train "$(dirname "$0")/bfcl_after_sft.yaml" --resume --dataset "$glaive" --output_dir "$out/sft" \
    ${MODEL:+--model "$MODEL"} ${EPOCHS:+--num_train_epochs "$EPOCHS"}

for category in simple multiple; do
    tasks=(--benchmark "bfcl-$category" --data "$bfcl")
    playing=(--max_completion_length 160 --concurrency 32 ${LIMIT:+--limit "$LIMIT"})
    tooltune eval overlap "$glaive" "${tasks[@]}"
    tooltune eval run "$out/sft" "${tasks[@]}" "${playing[@]}" --adapter null --output-dir "$out/$category/base"
    tooltune eval run "$out/sft" "${tasks[@]}" "${playing[@]}" --output-dir "$out/$category/sft"
    tooltune eval compare "$out/$category/base" "$out/$category/sft" -o "$out/$category.html"
done
