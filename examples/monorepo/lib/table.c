#include <stdio.h>
#include "primes.h"

int main(void) {
    printf("[2");
    for (int n = 3; n < LIMIT; n++)
        if (is_prime(n)) printf(",%d", n);
    puts("]");
}
