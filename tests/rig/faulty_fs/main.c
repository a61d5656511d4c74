// A FUSE file system that serves the folder $DISK at $POINT, and injects faults. tests/it/harness/mount.rs drives it.
//
// Each line on stdin is a new set of rules, or `?`, and is answered with the rules' counts. It exits when stdin closes.
// $BEEGFS makes it imitate BeeGFS, and $CACHE_FOLDERS lets the kernel cache folder lookups for a second. The folders
// are passed in the environment so that the harness does not mistake this for one of a run's processes.

#define FUSE_USE_VERSION 312
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fuse_lowlevel.h>
#include <limits.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rules.h"

// A node is a file that the kernel has looked up. Its address serves as its FUSE node id.
struct node {
  ino_t inode;
  int descriptor;
  uint64_t lookups;
  atomic_int handles;
};

struct handle {
  int descriptor;
  long opened;
  // Whether its pages were last loaded by `read` rather than through a memory mapping.
  atomic_bool was_read;
};

static struct node root;
static void *nodes;
static pthread_mutex_t nodes_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct fuse_session *session;
static bool is_beegfs, caches_folders;

static struct node *node_of(fuse_ino_t number) { return number == FUSE_ROOT_ID ? &root : (struct node *)number; }
static int at(fuse_ino_t number) { return node_of(number)->descriptor; }
static struct handle *handle_of(struct fuse_file_info *file) { return (struct handle *)file->fh; }

// A node's descriptor only identifies the file. This path can be used to open it.
static char *path_of(fuse_ino_t number, char path[32]) {
  snprintf(path, 32, "/proc/self/fd/%d", at(number));
  return path;
}

static int by_path(fuse_req_t request, const char *name, fuse_ino_t number, const char *entry) {
  return rules_fault((struct call){name, true, at(number), entry, fuse_req_ctx(request)->pid, 0});
}

static int by_handle(fuse_req_t request, const char *name, struct fuse_file_info *file) {
  struct handle *handle = handle_of(file);
  return rules_fault((struct call){name, false, handle->descriptor, NULL, fuse_req_ctx(request)->pid, handle->opened});
}

// If either of these functions returns true, it has already replied to the request.
static bool refused(fuse_req_t request, int fault) {
  if (fault > 0) fuse_reply_err(request, fault);
  return fault > 0;
}

static bool failed(fuse_req_t request, long result) { return refused(request, result < 0 ? errno : 0); }

static void finish(fuse_req_t request, long result) { fuse_reply_err(request, result < 0 ? errno : 0); }

static int compare_nodes(const void *one, const void *other) {
  ino_t first = ((const struct node *)one)->inode, second = ((const struct node *)other)->inode;
  return (first > second) - (first < second);
}

static int enter(fuse_ino_t parent, const char *name, struct fuse_entry_param *entry) {
  int descriptor = openat(at(parent), name, O_PATH | O_NOFOLLOW);
  if (descriptor < 0) return -1;
  *entry = (struct fuse_entry_param){0};
  fstat(descriptor, &entry->attr);
  struct node *fresh = malloc(sizeof *fresh);
  *fresh = (struct node){.inode = entry->attr.st_ino, .descriptor = descriptor};
  pthread_mutex_lock(&nodes_mutex);
  struct node *node = *(struct node **)tsearch(fresh, &nodes, compare_nodes);
  node->lookups++;
  if (node != fresh) {
    // A file with several names is known by the last one that was used.
    if (!S_ISDIR(entry->attr.st_mode)) dup2(descriptor, node->descriptor);
    close(descriptor);
    free(fresh);
  }
  pthread_mutex_unlock(&nodes_mutex);
  entry->ino = (fuse_ino_t)node;
  entry->entry_timeout = caches_folders && S_ISDIR(entry->attr.st_mode);
  return 0;
}

static void on_forget(fuse_req_t request, fuse_ino_t number, uint64_t lookups) {
  struct node *node = node_of(number);
  pthread_mutex_lock(&nodes_mutex);
  if (node != &root && (node->lookups -= lookups) == 0) {
    tdelete(node, &nodes, compare_nodes);
    close(node->descriptor);
    free(node);
  }
  pthread_mutex_unlock(&nodes_mutex);
  fuse_reply_none(request);
}

static void on_init(void *data, struct fuse_conn_info *connection) {
  // The caller of a read must still be blocked, so that `is_in_a_read` can see its system call.
  connection->want &= ~(FUSE_CAP_ASYNC_READ | FUSE_CAP_HANDLE_KILLPRIV);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name) {
  struct fuse_entry_param entry;
  int fault = by_path(request, "getattr", parent, name);
  if (refused(request, fault) || failed(request, enter(parent, name, &entry))) return;
  if (fault == ZEROS) entry.attr.st_size = 0;
  fuse_reply_entry(request, &entry);
}

static void drop_pages(fuse_ino_t number) { fuse_lowlevel_notify_inval_inode(session, number, 0, 0); }

static bool is_in_a_read(pid_t caller) {
  char file[32], text[16] = "running";
  snprintf(file, sizeof file, "/proc/%d/syscall", caller);
  for (int tries = 0; tries < 1000 && text[0] == 'r'; tries++) {
    if (tries) usleep(50);
    int descriptor = open(file, O_RDONLY);
    ssize_t length = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    if (length <= 0) return false;
  }
  long call = text[0] == 'r' ? -1 : atol(text);
  return call == SYS_read || call == SYS_pread64 || call == SYS_readv || call == SYS_preadv || call == SYS_preadv2 ||
         call == SYS_sendfile || call == SYS_splice;
}

// The kernel asks with a handle before each read, even one that its cache can answer.
static void on_getattr(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  struct stat status;
  int fault = file ? by_handle(request, "fstat", file) : by_path(request, "getattr", number, NULL);
  if (refused(request, fault) || failed(request, fstat(at(number), &status))) return;
  if (fault == ZEROS) status.st_size = 0;
  if (file && is_beegfs && is_in_a_read(fuse_req_ctx(request)->pid)) drop_pages(number);
  fuse_reply_attr(request, &status, 0);
}

static struct timespec time_to_set(int changes, int given, int now, struct timespec time) {
  return changes & now ? (struct timespec){0, UTIME_NOW} : changes & given ? time : (struct timespec){0, UTIME_OMIT};
}

static void on_setattr(fuse_req_t request, fuse_ino_t number, struct stat *to, int changes,
                       struct fuse_file_info *file) {
  char path[32];
  const char *name = changes & FUSE_SET_ATTR_SIZE ? "truncate" : "setattr";
  if (refused(request, file ? by_handle(request, name, file) : by_path(request, name, number, NULL))) return;
  path_of(number, path);
  uid_t user = changes & FUSE_SET_ATTR_UID ? to->st_uid : (uid_t)-1;
  gid_t group = changes & FUSE_SET_ATTR_GID ? to->st_gid : (gid_t)-1;
  struct timespec times[] = {time_to_set(changes, FUSE_SET_ATTR_ATIME, FUSE_SET_ATTR_ATIME_NOW, to->st_atim),
                             time_to_set(changes, FUSE_SET_ATTR_MTIME, FUSE_SET_ATTR_MTIME_NOW, to->st_mtim)};
  if (changes & FUSE_SET_ATTR_MODE && failed(request, chmod(path, to->st_mode))) return;
  if (changes & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID) && failed(request, chown(path, user, group))) return;
  if (changes & FUSE_SET_ATTR_SIZE && failed(request, truncate(path, to->st_size))) return;
  if (failed(request, utimensat(AT_FDCWD, path, times, 0)) || failed(request, fstat(at(number), to))) return;
  fuse_reply_attr(request, to, 0);
}

static void on_readlink(fuse_req_t request, fuse_ino_t number) {
  char target[PATH_MAX + 1] = "";
  if (refused(request, by_path(request, "readlink", number, NULL))) return;
  if (!failed(request, readlinkat(at(number), "", target, PATH_MAX))) fuse_reply_readlink(request, target);
}

static int give_to_the_caller(fuse_req_t request, fuse_ino_t parent, const char *name) {
  const struct fuse_ctx *caller = fuse_req_ctx(request);
  return fchownat(at(parent), name, caller->uid, caller->gid, AT_SYMLINK_NOFOLLOW);
}

static void finish_making(fuse_req_t request, fuse_ino_t parent, const char *name, int result) {
  struct fuse_entry_param entry;
  if (failed(request, result) || failed(request, give_to_the_caller(request, parent, name))) return;
  if (!failed(request, enter(parent, name, &entry))) fuse_reply_entry(request, &entry);
}

static void on_mknod(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode, dev_t device) {
  if (refused(request, by_path(request, "mknod", parent, name))) return;
  finish_making(request, parent, name, mknodat(at(parent), name, mode, device));
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode) {
  if (refused(request, by_path(request, "mkdir", parent, name))) return;
  finish_making(request, parent, name, mkdirat(at(parent), name, mode));
}

static void on_symlink(fuse_req_t request, const char *target, fuse_ino_t parent, const char *name) {
  if (refused(request, by_path(request, "symlink", parent, name))) return;
  finish_making(request, parent, name, symlinkat(target, at(parent), name));
}

static void on_link(fuse_req_t request, fuse_ino_t number, fuse_ino_t parent, const char *name) {
  char path[32];
  struct fuse_entry_param entry;
  if (refused(request, by_path(request, "link", parent, name))) return;
  if (failed(request, linkat(AT_FDCWD, path_of(number, path), at(parent), name, AT_SYMLINK_FOLLOW))) return;
  if (!failed(request, enter(parent, name, &entry))) fuse_reply_entry(request, &entry);
}

static void on_unlink(fuse_req_t request, fuse_ino_t parent, const char *name) {
  if (!refused(request, by_path(request, "unlink", parent, name))) finish(request, unlinkat(at(parent), name, 0));
}

static void on_rmdir(fuse_req_t request, fuse_ino_t parent, const char *name) {
  if (refused(request, by_path(request, "rmdir", parent, name))) return;
  finish(request, unlinkat(at(parent), name, AT_REMOVEDIR));
}

static bool is_open(fuse_ino_t parent, const char *name) {
  struct stat status;
  if (fstatat(at(parent), name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISREG(status.st_mode)) return false;
  pthread_mutex_lock(&nodes_mutex);
  struct node **found = tfind(&(struct node){.inode = status.st_ino}, &nodes, compare_nodes);
  bool has_handles = found && (*found)->handles > 0;
  pthread_mutex_unlock(&nodes_mutex);
  return has_handles;
}

// The kernel reports a close only after it has returned, so wait briefly in case the file was just closed.
static bool stays_open(fuse_ino_t parent, const char *name) {
  for (int tries = 0; tries < 100; tries++, usleep(5000))
    if (!is_open(parent, name)) return false;
  return true;
}

static void on_rename(fuse_req_t request, fuse_ino_t from, const char *name, fuse_ino_t to, const char *new_name,
                      unsigned flags) {
  if (refused(request, by_path(request, "rename", from, name))) return;
  if (refused(request, by_path(request, "rename", to, new_name))) return;
  if (flags && refused(request, by_path(request, "rename_flags", from, name))) return;
  if (is_beegfs && from != to && refused(request, stays_open(from, name) ? EBUSY : 0)) return;
  finish(request, renameat2(at(from), name, at(to), new_name, flags));
}

static void hand_out(fuse_ino_t number, int descriptor, struct fuse_file_info *file) {
  struct handle *handle = malloc(sizeof *handle);
  *handle = (struct handle){.descriptor = descriptor, .opened = rules_version()};
  node_of(number)->handles++;
  file->fh = (uint64_t)handle;
  file->keep_cache = is_beegfs;
}

static void open_as(const char *call, fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  char path[32];
  if (refused(request, by_path(request, call, number, NULL))) return;
  int descriptor = open(path_of(number, path), file->flags & ~(O_NOFOLLOW | O_DIRECT));
  if (failed(request, descriptor)) return;
  hand_out(number, descriptor, file);
  fuse_reply_open(request, file);
}

static void on_open(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  open_as("open", request, number, file);
}

static void on_opendir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  open_as("opendir", request, number, file);
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file) {
  struct fuse_entry_param entry;
  if (refused(request, by_path(request, "create", parent, name))) return;
  int descriptor = openat(at(parent), name, file->flags & ~O_DIRECT, mode);
  if (failed(request, descriptor)) return;
  if (failed(request, give_to_the_caller(request, parent, name)) || failed(request, enter(parent, name, &entry))) {
    close(descriptor);
    return;
  }
  hand_out(entry.ino, descriptor, file);
  fuse_reply_create(request, &entry, file);
}

static void on_read(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *file) {
  int fault = by_handle(request, "read", file);
  if (refused(request, fault)) return;
  if (is_beegfs) handle_of(file)->was_read = is_in_a_read(fuse_req_ctx(request)->pid);
  char *bytes = malloc(size);
  ssize_t length = fault == EMPTY ? 0 : pread(handle_of(file)->descriptor, bytes, size, offset);
  if (!failed(request, length)) fuse_reply_buf(request, fault == ZEROS ? memset(bytes, 0, length) : bytes, length);
  free(bytes);
}

static void on_write(fuse_req_t request, fuse_ino_t number, const char *bytes, size_t size, off_t offset,
                     struct fuse_file_info *file) {
  if (refused(request, by_handle(request, "write", file))) return;
  ssize_t length = pwrite(handle_of(file)->descriptor, bytes, size, offset);
  if (!failed(request, length)) fuse_reply_write(request, length);
}

static void on_flush(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  if (atomic_exchange(&handle_of(file)->was_read, false)) drop_pages(number);
  fuse_reply_err(request, by_handle(request, "close", file));
}

// No test cuts the power under this file system, so nothing needs to reach the disk.
static void on_fsync(fuse_req_t request, fuse_ino_t number, int only_data, struct fuse_file_info *file) {
  fuse_reply_err(request, by_handle(request, "fsync", file));
}

static void on_release(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file) {
  close(handle_of(file)->descriptor);
  free(handle_of(file));
  node_of(number)->handles--;
  fuse_reply_err(request, 0);
}

static void on_readdir(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, struct fuse_file_info *file) {
  int fault = by_path(request, "readdir", number, NULL), descriptor = handle_of(file)->descriptor;
  if (refused(request, fault) || failed(request, lseek(descriptor, offset, SEEK_SET))) return;
  char *found = malloc(size), *answer = malloc(size);
  ssize_t length = fault == EMPTY ? 0 : getdents64(descriptor, found, size);
  size_t used = 0;
  for (ssize_t next = 0; next < length;) {
    struct dirent64 *entry = (struct dirent64 *)(found + next);
    struct stat status = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
    size_t needed = fuse_add_direntry(request, answer + used, size - used, entry->d_name, &status, entry->d_off);
    if (needed > size - used) break;
    used += needed;
    next += entry->d_reclen;
  }
  if (!failed(request, length)) fuse_reply_buf(request, answer, used);
  free(found);
  free(answer);
}

static void on_statfs(fuse_req_t request, fuse_ino_t number) {
  struct statvfs status;
  int fault = by_path(request, "statfs", number, NULL);
  if (refused(request, fault) || failed(request, fstatvfs(root.descriptor, &status))) return;
  // Like BeeGFS, it reports no inode counts.
  status.f_files = status.f_ffree = status.f_favail = 0;
  if (fault == ZEROS) status.f_bfree = status.f_bavail = 0;
  fuse_reply_statfs(request, &status);
}

static void on_flock(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file, int operation) {
  int fault = by_handle(request, "flock", file);
  if (!refused(request, fault)) finish(request, fault == GRANTED ? 0 : flock(handle_of(file)->descriptor, operation));
}

static void *obey(void *nothing) {
  char *line = NULL;
  size_t room = 0;
  do rules_report(stdout);
  while (getline(&line, &room, stdin) > 0 && (line[0] == '?' || rules_replace(line)));
  // Any call that is still waiting for a reply now gets an error.
  _exit(0);
}

int main(int count, char **arguments) {
  struct fuse_lowlevel_ops calls = {
      .init = on_init,       .lookup = on_lookup,     .forget = on_forget,   .getattr = on_getattr,
      .setattr = on_setattr, .readlink = on_readlink, .mknod = on_mknod,     .mkdir = on_mkdir,
      .symlink = on_symlink, .link = on_link,         .unlink = on_unlink,   .rmdir = on_rmdir,
      .rename = on_rename,   .open = on_open,         .create = on_create,   .read = on_read,
      .write = on_write,     .flush = on_flush,       .fsync = on_fsync,     .release = on_release,
      .opendir = on_opendir, .readdir = on_readdir,   .fsyncdir = on_fsync,  .releasedir = on_release,
      .statfs = on_statfs,   .flock = on_flock,
  };
  is_beegfs = getenv("BEEGFS");
  caches_folders = getenv("CACHE_FOLDERS");
  // The kernel then keeps the locks itself, for this mount alone.
  if (is_beegfs) calls.flock = NULL;

  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  umask(0);
  const char *disk = getenv("DISK"), *point = getenv("POINT");
  if (!disk || !point || (root.descriptor = open(disk, O_PATH)) < 0) return 2;
  rules_skip_prefix(strlen(disk));

  char *words[] = {arguments[0], "-o", "allow_other,fsname=faulty,subtype=faulty"};
  struct fuse_args options = FUSE_ARGS_INIT(3, words);
  session = fuse_session_new(&options, &calls, sizeof calls, NULL);
  if (!session || fuse_session_mount(session, point)) return 1;
  pthread_t listener;
  pthread_create(&listener, NULL, obey, NULL);
  struct fuse_loop_config *threads = fuse_loop_cfg_create();
  fuse_loop_cfg_set_max_threads(threads, 1000);
  fuse_session_loop_mt(session, threads);
  // Keep answering stdin after the last user of an unmounted file system has gone.
  pthread_join(listener, NULL);
}
