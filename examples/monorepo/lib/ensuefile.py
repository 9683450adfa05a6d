from ensue import glob, out, param, sh

flags = param("cflags", ["-O2", "-Wall"])
objects = {
    c.stem: sh("cc {flags} -fPIC -c {c} -o {o}", flags=flags, c=c, o=out(f"build/{c.stem}.o")) for c in glob("*.c")
}
shared = sh("cc -shared {o} -o {so}", o=objects["primes"], so=out("build/libprimes.so"))
table = sh("cc {o} -o {exe}", o=list(objects.values()), exe=out("build/table"))
