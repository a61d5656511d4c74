#define _GNU_SOURCE
#include "rules.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -10, STALE = -11, COUNT = -12, MOST_RULES = 256 };

static struct rule {
  char calls[256], pattern[512], caller[64];
  int fault, percent;
  // How many more times it may fire. A negative number is no limit.
  long left;
  long matched;
} rules[MOST_RULES];
static int count;
static long version = 1, fired;
static size_t prefix;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t replaced = PTHREAD_COND_INITIALIZER;

void rules_skip_prefix(size_t length) { prefix = length; }

static int fault_named(const char *word) {
  static const struct {
    const char *word;
    int fault;
  } words[] = {{"hang", HANG},   {"stale", STALE},     {"zeros", ZEROS},
               {"empty", EMPTY}, {"granted", GRANTED}, {"count", COUNT}};
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    if (!strcmp(word, words[i].word)) return words[i].fault;
  for (int number = 1; number < 256; number++)
    if (strerrorname_np(number) && !strcmp(word, strerrorname_np(number))) return number;
  return 0;
}

static bool parse(const char *line, struct rule *rule) {
  char calls[250], fault[32], *word = fault;
  *rule = (struct rule){.percent = 100, .left = -1};
  if (sscanf(line, "%249s %31s %511s %63s", calls, fault, rule->pattern, rule->caller) < 3) return false;
  snprintf(rule->calls, sizeof rule->calls, ",%s,", calls);
  if (!strncmp(fault, "once:", 5)) {
    rule->left = 1;
    word += 5;
  } else if (strchr(fault, '%')) {
    rule->percent = atoi(fault);
    word = strchr(fault, '%') + 1;
  }
  return (rule->fault = fault_named(word)) != 0;
}

bool rules_replace(char *text) {
  bool is_understood = true;
  char *rest;
  pthread_mutex_lock(&mutex);
  count = 0;
  for (char *line = strtok_r(text, ";\n", &rest); line && is_understood; line = strtok_r(NULL, ";\n", &rest))
    if ((is_understood = count < MOST_RULES && parse(line, &rules[count]))) count++;
  version++;
  pthread_cond_broadcast(&replaced);
  pthread_mutex_unlock(&mutex);
  return is_understood;
}

long rules_version(void) {
  pthread_mutex_lock(&mutex);
  long current = version;
  pthread_mutex_unlock(&mutex);
  return current;
}

void rules_report(FILE *to) {
  pthread_mutex_lock(&mutex);
  fprintf(to, "%ld", fired);
  for (int i = 0; i < count; i++) fprintf(to, " %ld", rules[i].matched);
  pthread_mutex_unlock(&mutex);
  fprintf(to, "\n");
  fflush(to);
}

static bool names_the_call(const struct rule *rule, struct call call) {
  char word[32];
  snprintf(word, sizeof word, ",%s,", call.name);
  // A forking test closes files that other tests have open, so `all` must not block `close`.
  return strstr(rule->calls, word) || (strstr(rule->calls, ",all,") && strcmp(call.name, "close")) ||
         (strstr(rule->calls, ",meta,") && call.is_meta);
}

static bool names_the_path(const struct rule *rule, struct call call) {
  char link[32], path[PATH_MAX + NAME_MAX + 2] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", call.descriptor);
  if (readlink(link, path, PATH_MAX) < (ssize_t)prefix) return false;
  char *deleted = strstr(path, " (deleted)");
  if (deleted) *deleted = 0;
  if (call.entry) strcat(strcat(path, "/"), call.entry);
  return !fnmatch(rule->pattern, path[prefix] ? path + prefix : "/", FNM_EXTMATCH);
}

static bool names_the_caller(const struct rule *rule, struct call call) {
  if (!rule->caller[0]) return true;
  char file[32], name[32] = "";
  snprintf(file, sizeof file, "/proc/%d/comm", call.caller);
  int descriptor = open(file, O_RDONLY);
  if (descriptor < 0) return false;
  ssize_t length = read(descriptor, name, sizeof name - 1);
  close(descriptor);
  name[length > 0 ? length - 1 : 0] = 0;
  return !fnmatch(rule->caller, name, FNM_EXTMATCH);
}

// A wrong answer applies only to the calls that can give it.
static bool can_happen(const struct rule *rule, struct call call) {
  bool is_read = !strcmp(call.name, "read");
  switch (rule->fault) {
    case STALE: return call.opened && call.opened < version;
    case ZEROS: return is_read || !strcmp(call.name, "statfs") || !strcmp(call.name, "getattr");
    case EMPTY: return is_read || !strcmp(call.name, "readdir");
    case GRANTED: return !strcmp(call.name, "flock");
    default: return true;
  }
}

static int first_fault(struct call call) {
  for (struct rule *rule = rules; rule < rules + count; rule++) {
    if (!rule->left || !names_the_call(rule, call) || !can_happen(rule, call)) continue;
    if (!names_the_path(rule, call) || !names_the_caller(rule, call) || random() % 100 >= rule->percent) continue;
    rule->matched++;
    if (rule->fault == COUNT) continue;
    if (rule->left > 0) rule->left--;
    fired++;
    return rule->fault;
  }
  return 0;
}

int rules_fault(struct call call) {
  int fault;
  pthread_mutex_lock(&mutex);
  while ((fault = first_fault(call)) == HANG)
    for (long seen = version; seen == version;) pthread_cond_wait(&replaced, &mutex);
  pthread_mutex_unlock(&mutex);
  return fault == STALE ? ESTALE : fault;
}
