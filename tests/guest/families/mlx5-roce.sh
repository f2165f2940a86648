# ConnectX-4 cards on Ethernet.
DEV_A=mlx5_0 DEV_B=mlx5_1 DRIVER=mlx5_core MODULES=(mlx5_ib mlx5_core)
source /rig/scripts/families/roce.sh

load_nic() {
	modprobe mlx5_core
}
