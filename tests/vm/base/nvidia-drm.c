/* A stand-in for nvidia_drm, to be loaded only in the guest. The simulated nvidia-smi refuses a reset while it is. */
#include <linux/module.h>

static int __init load(void) { return 0; }
static void __exit unload(void) {}

module_init(load);
module_exit(unload);
MODULE_LICENSE("GPL");
MODULE_DESCRIPTION("Stand-in nvidia_drm for a test VM");
