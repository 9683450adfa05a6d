const primes: number[] = await (await fetch("primes.json")).json();
document.body.textContent = `Primes: ${primes.join(", ")}`;
export {};
