source /rig/scripts/families/mlx4-roce.sh
source /rig/scripts/families/wire.sh
