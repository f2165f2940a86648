source /rig/scripts/families/mlx5-roce.sh
source /rig/scripts/families/wire.sh
