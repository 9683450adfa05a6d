#define LIMIT 30
int is_prime(int n);
