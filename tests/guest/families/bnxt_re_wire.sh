source /rig/scripts/families/bnxt_re.sh
source /rig/scripts/families/wire.sh
