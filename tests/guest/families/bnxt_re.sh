# NetXtreme cards.
DEV_A=bnxt_re0 DEV_B=bnxt_re1 DRIVER=bnxt MODULES=(bnxt_re bnxt_en)
source /rig/scripts/families/roce.sh

load_nic() {
	# QEMU's root ports do not say that they complete atomics, so the kernel would leave them off.
	setpci -d 14e4: CAP_EXP+0x28.w=0x40:0x40
	modprobe bnxt_en
}
