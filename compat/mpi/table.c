/* A hash table with chaining, keyed by MPI handles. */
#include "layer.h"

static Entry **bucket_of(const Table *table, uintptr_t key) { return &table->buckets[hash(key, table->size)]; }

static void grow(Table *table) {
    Table larger = {.size = table->size ? 2 * table->size : 256};
    larger.buckets = allocate(larger.size * sizeof(Entry *));
    for (size_t i = 0; i < table->size; i++)
        for (Entry *entry = table->buckets[i], *next; entry; entry = next) next = entry->next, table_add(&larger, entry, entry->key);
    free(table->buckets);
    *table = larger;
}

void table_add(Table *table, Entry *entry, uintptr_t key) {
    if (2 * table->count >= table->size) grow(table);
    Entry **bucket = bucket_of(table, key);
    *entry = (Entry){key, *bucket};
    *bucket = entry;
    table->count++;
}

void table_remove(Table *table, Entry *entry) {
    Entry **link = bucket_of(table, entry->key);
    while (*link != entry) link = &(*link)->next;
    *link = entry->next;
    table->count--;
}
