// The rules that make the file system misbehave. tests/it/harness/mount.rs describes how they are written.

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

// These are the wrong answers. Any other fault is an errno, and 0 is none.
enum { ZEROS = -1, EMPTY = -2, GRANTED = -3 };

struct call {
  const char *name;
  // Whether the call goes to the metadata server, rather than to a file that is already open.
  bool is_meta;
  // The path is that of the descriptor, with the entry below it if there is one.
  int descriptor;
  const char *entry;
  pid_t caller;
  // What `rules_version` gave when the file was opened, or 0 for a call by path.
  long opened;
};

// Paths are matched without this many bytes at their start.
void rules_skip_prefix(size_t length);

// Takes rules with semicolons between them, and returns whether it understood them all.
bool rules_replace(char *text);

long rules_version(void);

// Writes one line: how many faults have been injected, and then how many calls each rule has matched.
void rules_report(FILE *to);

// Blocks while a rule says that the call hangs.
int rules_fault(struct call call);
