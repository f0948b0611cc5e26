# Sets native_gpus to the compute capabilities of this machine's GPUs that ropewalk serves, as 80;90.

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE listed ERROR_QUIET)
string(REPLACE "\n" ";" native_gpus "${listed}")
list(FILTER native_gpus INCLUDE REGEX "^([89]|[1-9][0-9])\\.[0-9]$")
list(TRANSFORM native_gpus REPLACE "\\." "")
list(REMOVE_DUPLICATES native_gpus)
