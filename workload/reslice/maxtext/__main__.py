from reslice.maxtext._start import start

if __name__ == "__main__":
    start()
