// Calls every function of libweir, rightly and wrongly: program POSTGRES_URL REDIS_URL

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <weir.h>

enum { THREADS = 4, MESSAGES = 20 };

static weir_t *weir;
static atomic_int handled;

static void succeeds(weir_error_t *error) {
  if (error) {
    fprintf(stderr, "%s\n", error->message);
    abort();
  }
}

static void fails(weir_error_t *error, weir_error_kind_t kind, const char *words) {
  assert(error && error->kind == kind && strstr(error->message, words));
  assert(error->is_transient == (kind == WEIR_ERROR_KIND_UNAVAILABLE));
  weir_error_free(error);
}

static weir_claim_t claim(weir_message_t message, weir_turn_t expected) {
  weir_claim_t claimed;
  succeeds(weir_claim(weir, &message, &claimed));
  assert(claimed.turn == expected);
  return claimed;
}

static void *consume(void *unused) {
  for (int number = 0; number < MESSAGES; number++) {
    char id[16];
    snprintf(id, sizeof id, "m%d", number);
    weir_claim_t claimed;
    succeeds(weir_claim(weir, &(weir_message_t){.consumer = "all", .id = id}, &claimed));
    if (claimed.turn == WEIR_TURN_FIRST) {
      handled++;
      succeeds(weir_complete(weir, claimed.ticket, NULL, 0));
    }
    weir_claim_free(&claimed);
  }
  return unused;
}

static void each_message_is_handled_once(void) {
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, consume, NULL);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  assert(handled == MESSAGES);
}

static void a_claim_takes_every_turn(void) {
  weir_message_t message = {.consumer = "billing", .id = "m", .payload = (const uint8_t *)"30", .payload_size = 2};
  weir_message_t attempt = message, recovery = message, other = message;
  attempt.attempt = "0123456789abcdef0123456789abcdef";
  recovery.recover = true;
  other.payload_size = 1;

  weir_claim_t claims[8];
  claims[0] = claim(message, WEIR_TURN_FIRST);
  succeeds(weir_release(weir, claims[0].ticket));
  claims[1] = claim(attempt, WEIR_TURN_FIRST);
  claims[2] = claim(attempt, WEIR_TURN_FIRST);
  assert(!strcmp(claims[1].ticket, claims[2].ticket));
  claims[3] = claim(message, WEIR_TURN_RUNNING);
  assert(claims[3].retry_after_ms > 1000);

  succeeds(weir_extend(weir, claims[1].ticket, 1));
  thrd_sleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
  claims[4] = claim(message, WEIR_TURN_UNKNOWN);
  claims[5] = claim(recovery, WEIR_TURN_FIRST);
  assert(strlen(claims[4].key) == 64 && claims[5].is_recovery);
  fails(weir_complete(weir, claims[1].ticket, NULL, 0), WEIR_ERROR_KIND_SUPERSEDED, "ticket");
  succeeds(weir_complete(weir, claims[5].ticket, (const uint8_t *)"a\0b", 3));
  claims[6] = claim(message, WEIR_TURN_DUPLICATE);
  assert(claims[6].result_size == 3 && !memcmp(claims[6].result, "a\0b", 3));
  claims[7] = claim(other, WEIR_TURN_OTHER_PAYLOAD);
  // Twice, which is harmless.
  for (int i = 0; i < 16; i++) weir_claim_free(&claims[i % 8]);
}

static void blooms_are_kept(void) {
  const char *ids[] = {"7", "8", "x", NULL};
  weir_bloom_status_t status;
  fails(weir_bloom_status(weir, "items", &status), WEIR_ERROR_KIND_NOT_FOUND, "items");
  succeeds(weir_bloom_attach_table(weir, "items", "items", "id"));
  succeeds(weir_bloom_status(weir, "items", &status));
  assert(status.ids == 100 && !status.not_ready);

  succeeds(weir_bloom_attach_set(weir, "codes", "integer", ids, 1));
  succeeds(weir_bloom_add(weir, "codes", ids, 2));
  fails(weir_bloom_add(weir, "codes", ids, 3), WEIR_ERROR_KIND_INVALID, "\"x\"");
  fails(weir_bloom_add(weir, "codes", ids, 4), WEIR_ERROR_KIND_INVALID, "NULL");
  succeeds(weir_bloom_rebuild(weir, "codes"));
  succeeds(weir_bloom_status(weir, "codes", &status));
  assert(status.ids == 2);
  weir_bloom_status_free(&status);
}

static void bad_arguments_are_named(void) {
  weir_claim_t claimed;
  weir_t *other;
  weir_error_kind_t invalid = WEIR_ERROR_KIND_INVALID;
  fails(weir_open(NULL, &other), invalid, "`options` is NULL");
  fails(weir_open(&(weir_options_t){.namespace_name = "shop"}, &other), invalid, "`postgres_url` is NULL");
  assert(!other);
  fails(weir_claim(NULL, NULL, &claimed), invalid, "`weir` is NULL");
  fails(weir_claim(weir, NULL, NULL), invalid, "`claim` is NULL");
  fails(weir_claim(weir, &(weir_message_t){.consumer = "a", .id = "\xff"}, &claimed), invalid, "`id` is not UTF-8");
  fails(weir_claim(weir, &(weir_message_t){.consumer = "a", .id = "m", .payload_size = 1}, &claimed), invalid, "`payload`");
  fails(weir_release(weir, "x"), invalid, "ticket");
  weir_claim_free(&claimed);
  weir_claim_free(NULL);
  weir_error_free(NULL);
  weir_close(NULL);
}

int main(int count, char **arguments) {
  assert(count == 3);
  weir_options_t options = {.namespace_name = "shop", .postgres_url = arguments[1], .redis_url = arguments[2]};
  succeeds(weir_open(&options, &weir));
  each_message_is_handled_once();
  a_claim_takes_every_turn();
  blooms_are_kept();
  bad_arguments_are_named();
  weir_close(weir);
  puts("ok");
}
