/* A stand-in for the GPU driver, to be loaded only in the guest.
 *
 * It lets /dev/nvidia* be opened, and logs what is written to /proc/fakegpu. Only the kernel itself can make such a
 * record: a line written to /dev/kmsg is marked as coming from user space, and gpuhc ignores it.
 */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/uaccess.h>

#define NVIDIA_MAJOR 195

static ssize_t log_line(struct file *file, const char __user *text, size_t length, loff_t *offset) {
    char *line = memdup_user_nul(text, min(length, (size_t)900));
    if (IS_ERR(line)) return PTR_ERR(line);
    printk(KERN_WARNING "%s\n", strim(line));
    kfree(line);
    return length;
}

static const struct file_operations device = {.owner = THIS_MODULE};
static const struct proc_ops logger = {.proc_write = log_line};

static int __init load(void) {
    proc_create("fakegpu", 0200, NULL, &logger);
    return register_chrdev(NVIDIA_MAJOR, "nvidia", &device);
}

static void __exit unload(void) {
    unregister_chrdev(NVIDIA_MAJOR, "nvidia");
    remove_proc_entry("fakegpu", NULL);
}

module_init(load);
module_exit(unload);
MODULE_LICENSE("GPL");
MODULE_DESCRIPTION("Stand-in GPU driver for a test VM");
