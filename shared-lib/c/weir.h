// libweir: handle each message once, and keep Weir's blooms. Link with -lweir.
// cbindgen writes this file from the library's source.
//
// Errors   A function that can fail returns NULL on success. Otherwise it returns an error, which
//          you free with weir_error_free, and leaves its outputs zeroed.
// Memory   Weir copies what you pass before it returns. What it gives you is yours, and each type
//          names the function that frees it. Those functions take NULL too.
// Text     Every `char *` is UTF-8 that ends in a NUL. Other text, and a NULL where none is allowed,
//          is a WEIR_ERROR_KIND_INVALID that names the argument.
// Threads  Any number of threads may use one weir_t at once, and their calls share commits. Calls
//          block. A weir_t has threads of its own, so open it after any fork.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// What a caller can do about an error.
typedef enum weir_error_kind_t {
  // An argument is wrong.
  WEIR_ERROR_KIND_INVALID = 1,
  // The call needs a store that weir_open was not given.
  WEIR_ERROR_KIND_NOT_CONFIGURED = 2,
  // There is no such bloom.
  WEIR_ERROR_KIND_NOT_FOUND = 3,
  // The ticket no longer holds its claim. Nothing was changed.
  WEIR_ERROR_KIND_SUPERSEDED = 4,
  // A store has refused, as for a wrong password or a missing grant.
  WEIR_ERROR_KIND_REFUSED = 5,
  // A store did not answer. The call may have been applied.
  WEIR_ERROR_KIND_UNAVAILABLE = 6,
  // A budget of memory is used up. Nothing was changed.
  WEIR_ERROR_KIND_NO_ROOM = 7,
  // A fault in Weir.
  WEIR_ERROR_KIND_INTERNAL = 8,
} weir_error_kind_t;

// What to do with a message.
typedef enum weir_turn_t {
  // The call failed.
  WEIR_TURN_NONE = 0,
  // Handle it, and then complete or release `ticket`.
  WEIR_TURN_FIRST = 1,
  // It was handled before, with `result`. Acknowledge it.
  WEIR_TURN_DUPLICATE = 2,
  // Another attempt is handling it. Have it delivered again after `retry_after_ms`.
  WEIR_TURN_RUNNING = 3,
  // An attempt took it and never reported back. Send it to a dead-letter queue, with `key`.
  WEIR_TURN_UNKNOWN = 4,
  // Its id was used before for a different payload. Send it to a dead-letter queue.
  WEIR_TURN_OTHER_PAYLOAD = 5,
} weir_turn_t;

// One namespace, on its stores. Free it with weir_close.
typedef struct weir_t weir_t;

// Why a call failed. Free it with weir_error_free.
typedef struct weir_error_t {
  enum weir_error_kind_t kind;
  // Whether the same call may succeed later.
  bool is_transient;
  // It holds no password, key or payload.
  char *message;
} weir_error_t;

// A bloom's size and readiness. Free what it points to with weir_bloom_status_free.
typedef struct weir_bloom_status_t {
  // Why the bloom refuses nothing now, or NULL if it is ready.
  char *not_ready;
  // About how many ids it holds.
  uint64_t ids;
  // How many it can hold before the service builds a larger one.
  uint64_t capacity;
  uint64_t bytes;
  // The estimated share of absent ids that pass.
  double false_positive_rate;
} weir_bloom_status_t;

// What weir_open needs. Zero it first.
typedef struct weir_options_t {
  // Keeps one application's keys and blooms apart from another's.
  const char *namespace_name;
  // postgres://USER[:PASSWORD]@HOST/DATABASE
  const char *postgres_url;
  // redis://HOST, or NULL. Blooms need it, and with it most duplicates spare Postgres.
  const char *redis_url;
  // Keys of 64 hex digits with commas between, or NULL. The first encrypts stored results.
  const char *answer_keys;
} weir_options_t;

// One delivery of a message. Zero it first: 0 and NULL mean the default.
typedef struct weir_message_t {
  // Consumers with different names each handle a message once.
  const char *consumer;
  // The id that the message's producer gave it.
  const char *id;
  // JSON is compared by its meaning, and anything else by its bytes. NULL is JSON's `null`, as in the API.
  const uint8_t *payload;
  size_t payload_size;
  // 32 random hex digits, new for each delivery. After a transient error, claim again under the
  // same attempt: if the first claim was committed, this gets its ticket.
  const char *attempt;
  // How long handling may take. Default: 60 seconds.
  uint64_t deadline_ms;
  // How long the id is remembered afterwards. Default: 24 hours.
  uint64_t ttl_ms;
  // Hand out a message whose outcome is unknown again, with `is_recovery`.
  bool recover;
} weir_message_t;

// The answer to a claim. Fields that `turn` does not name are 0. Free them with weir_claim_free.
typedef struct weir_claim_t {
  enum weir_turn_t turn;
  char *ticket;
  // With a ticket: an earlier attempt may have handled the message.
  bool is_recovery;
  // NULL if the result was not kept.
  uint8_t *result;
  size_t result_size;
  uint64_t retry_after_ms;
  // Names the message to `weir key show` and `weir key resolve`.
  char *key;
} weir_claim_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Installs a trigger on the table, and loads the ids in this column. From then on, a row is in the
// bloom as soon as it is committed. `table` is written as in SQL, and the role must own it.
struct weir_error_t *weir_bloom_attach_table(const struct weir_t *weir,
                                             const char *name,
                                             const char *table,
                                             const char *column);

// Makes a bloom of ids that are in no table, and loads these. `id_type` is "integer", "uuid" or
// "text". It must be given every id that exists, now or through weir_bloom_add.
struct weir_error_t *weir_bloom_attach_set(const struct weir_t *weir,
                                           const char *name,
                                           const char *id_type,
                                           const char *const *ids,
                                           size_t count);

// Adds ids to a set. Once this returns, none of them is refused.
struct weir_error_t *weir_bloom_add(const struct weir_t *weir,
                                    const char *name,
                                    const char *const *ids,
                                    size_t count);

// Loads all of the ids again. The service swaps the new bloom in within seconds.
struct weir_error_t *weir_bloom_rebuild(const struct weir_t *weir, const char *name);

// Says how large a bloom is, and whether it is ready.
struct weir_error_t *weir_bloom_status(const struct weir_t *weir,
                                       const char *name,
                                       struct weir_bloom_status_t *status);

// Frees what a status points to. The struct itself is yours.
void weir_bloom_status_free(struct weir_bloom_status_t *status);

// Frees an error, with its message.
void weir_error_free(struct weir_error_t *error);

// Connects, makes or upgrades Weir's tables, and starts to delete expired ids in the background.
struct weir_error_t *weir_open(const struct weir_options_t *options, struct weir_t **weir);

// Closes the connections and stops the threads. No other call may be using `weir`.
void weir_close(struct weir_t *weir);

// Claims a message, and says what to do with it. It waits for Postgres for up to 10 seconds.
struct weir_error_t *weir_claim(const struct weir_t *weir,
                                const struct weir_message_t *message,
                                struct weir_claim_t *claim);

// Frees what a claim points to, and zeroes it. The struct itself is yours.
void weir_claim_free(struct weir_claim_t *claim);

// Moves the deadline to this long from now. After WEIR_ERROR_KIND_SUPERSEDED, stop the work.
struct weir_error_t *weir_extend(const struct weir_t *weir,
                                 const char *ticket,
                                 uint64_t deadline_ms);

// Records that the message was handled. Duplicates get `result`, unless it is over 16 MB. After a
// transient error, call this again.
struct weir_error_t *weir_complete(const struct weir_t *weir,
                                   const char *ticket,
                                   const uint8_t *result,
                                   size_t result_size);

// Records that the message was certainly not handled, so that its next delivery is.
struct weir_error_t *weir_release(const struct weir_t *weir, const char *ticket);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
